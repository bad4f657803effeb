"""Start an engine by hand, as a user of `engine.urls` would."""

import contextlib
import os
import signal
import subprocess
import urllib.request
from pathlib import Path

from offbeat.rollout.engines import sglang_server
from offbeat.runtime import network
from tests.support import warm
from tests.support.running import wait_until

KEY = "key-of-the-tests"


class Server:
    """Real SGLang if its interpreter is given, and otherwise the embedded engine."""

    def __init__(self, model, log, sglang_python=None, tp=1, *flags):
        self.log = log
        self._holder = network.reserve_port()
        self.url = network.url_of(self._holder)
        env = os.environ | {"SGLANG_API_KEY": KEY, "SGLANG_ADMIN_API_KEY": KEY}
        if sglang_python:
            script = Path(sglang_server.__file__).with_name("serve.py")
            command = [sglang_python, script, "--tp-size", str(tp)]
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{log}.store"
        else:
            command = warm.command(warm.ENGINE)
        if tp > 1:
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
                map(str, sorted(os.sched_getaffinity(0))[:tp])
            )
        port = str(self._holder.getsockname()[1])
        command += ["--model-path", model, "--port", port, "--device", "cpu", *flags]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, env=env, stdout=file, stderr=file, start_new_session=True
            )

    def _ready(self):
        assert self.process.poll() is None, self.log.read_text()[-4000:]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(f"{self.url}/ready", timeout=5):
            return True

    def __enter__(self):
        try:
            wait_until(self._ready, 240, "the server")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._holder.close()
