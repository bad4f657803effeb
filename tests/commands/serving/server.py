"""Run `offbeat serve`, and talk to it through the real SDK."""

import json
import os
import signal
import subprocess
import urllib.request

import psutil
import tinker

from tests.support.running import OFFBEAT, assert_all_end, descendants_of, wait_until

NAME = "tiny/model"


class Server:
    """Leaving the `with` block kills it, if it is still there."""

    def __init__(self, folder, model, *overrides, launcher=OFFBEAT, key="", name=NAME):
        folder.mkdir(parents=True, exist_ok=True)
        self.dir, self.name, self._log = folder / "served", name, folder / "serve.txt"
        settings = [f"model.path={model}", f"run.dir={self.dir}", f"serve.model_name={name}"]
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*launcher, "serve", "--json", "serve.port=0", *settings, *overrides],
                cwd=folder,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TINKER_API_KEY": key},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self.key, self._services = key, []

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.output
            return [line for line in self.output.split("\n")[:-1] if line.startswith('{"url"')]

        ready = json.loads(wait_until(announced, 300, "the server")[0])
        self.url, self.key = ready["url"], ready["api_key"] or self.key
        self.env = {"TINKER_BASE_URL": self.url, "TINKER_API_KEY": self.key}
        self.rest = tinker.RestClient(base_url=self.url, api_key=self.key)
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            try:
                self.close_sessions()
            finally:
                self.end(signal.SIGKILL)

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        return descendants_of(self.process)

    def end(self, number):
        """Gives the exit code, once all its processes are gone."""
        children = self.descendants()
        self.process.send_signal(number)
        code = self.process.wait(60)
        assert_all_end(children, 30)
        return code

    def service(self):
        self._services.append(tinker.ServiceClient(base_url=self.url, api_key=self.key))
        return self._services[-1]

    def close_sessions(self):
        while self._services:
            self._services.pop().close("success").result(30)

    def trainer(self, rank=4, seed=0, **parts):
        return self.service().create_lora_training_client(self.name, rank, seed, **parts).result()

    def download(self, path, folder):
        folder.mkdir(parents=True)
        for name, url in self.rest.get_external_weights_urls(path).result().urls.items():
            urllib.request.urlretrieve(url, folder / name)
        return folder

    def export(self, trainer, folder):
        return self.download(trainer.save_weights_external(folder.name).result().path, folder)

    def http(self, route, body=None, key=None, method=None):
        """Without the SDK. Gives the status and the reply."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"X-API-Key": self.key if key is None else key}
        request = urllib.request.Request(f"{self.url}/api/v1/{route}", data, headers, method=method)
        try:
            reply = urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as error:
            reply = error
        raw = reply.read()
        return reply.status, json.loads(raw) if "json" in reply.headers["Content-Type"] else raw
