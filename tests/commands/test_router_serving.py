"""The router's server and client, with the stock openai client."""

import asyncio
import contextlib
import json
import os
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import openai
import psutil
import pytest

import offbeat
from offbeat.runtime import network
from tests.support.running import OFFBEAT, ROOT, is_running, tiny_job, wait_until
from tests.support.tiny import write_tasks

SHORT, LONG = "Hi", "word " * 200  # either side of router-length-0.5
MODEL = "router-length-0.5"


class ModelStandIn(BaseHTTPRequestHandler):
    """For faults: it gives a status, holds a stream until told to go on, or breaks it off."""

    def do_POST(self):
        server = self.server
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.headers["Authorization"], asked))
        part = {"role": "assistant", "content": asked["model"]}
        body = json.dumps({"choices": [{"index": 0, "message": part, "delta": part}]}).encode()
        streams = asked.get("stream") and server.status == 200
        first, rest = (b"data: %b\n\n" % body, b"data: [DONE]\n\n") if streams else (body, b"")
        self.send_response(server.status)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        if server.breaks != "quietly":
            self.send_header("Content-Length", str(len(first + rest)))
        self.end_headers()
        self.wfile.write(first)
        assert server.goes_on.wait(30)
        self.wfile.write(rest[:9] if server.breaks else rest)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def sides():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), ModelStandIn) for _ in range(2)]
    for server in servers:
        server.status, server.breaks, server.requests = 200, False, []
        server.url, server.goes_on = f"http://127.0.0.1:{server.server_port}/v1", threading.Event()
        server.goes_on.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield SimpleNamespace(weak=servers[0], strong=servers[1])
    for server in servers:
        stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.fixture
def served(sides, tmp_path):
    flags = ["--weak-url", sides.weak.url, "--weak-model", "small", "--port", "0", "--json"]
    flags += ["--strong-url", sides.strong.url, "--strong-model", "large"]
    env = os.environ | {"OFFBEAT_STRONG_API_KEY": "paid"}
    command = [*OFFBEAT, "route", "serve", "length", "random", *flags]
    output = tmp_path / "output.json"
    with output.open("w") as file, subprocess.Popen(command, stdout=file, env=env) as process:
        try:
            wait_until(lambda: output.read_text().endswith("\n"), 60, "the router")
            about = json.loads(output.read_text())
            assert output.stat().st_mode & 0o077 == 0  # since it holds the key
            yield openai.OpenAI(base_url=about["url"], api_key=about["api_key"], max_retries=0)
        finally:
            process.terminate()
    assert process.returncode == 0


def in_process(sides, kind=openai.OpenAI):
    clients = {
        f"{name}_client": kind(base_url=side.url, api_key="paid", max_retries=0)
        for name, side in vars(sides).items()
    }
    return offbeat.RouterClient(["length"], "large", "small", **clients)


def ask(client, text, model=MODEL, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, **options)


def answer(client, text, model=MODEL):
    return ask(client, text, model).choices[0].message.content


@pytest.mark.parametrize("way", ["server", "client"])
def test_prompts_go_by_their_score_and_to_the_other_side_if_one_is_down(way, sides, request):
    client = request.getfixturevalue("served") if way == "server" else in_process(sides)
    assert [answer(client, text) for text in (SHORT, LONG)] == ["small", "large"]
    assert answer(client, SHORT, "router-length-0") == "large"
    ask(client, [{"type": "text", "text": LONG}], seed=7)
    key, asked = sides.strong.requests[-1]
    assert (key, asked["seed"]) == ("Bearer paid", 7)
    with pytest.raises((openai.NotFoundError, offbeat.ConfigError), match="where NAME is length"):
        ask(client, SHORT, "router-mf-0.1")

    sides.strong.status = 400
    with pytest.raises(openai.BadRequestError):
        ask(client, LONG)
    sides.strong.status, before = 503, len(sides.strong.requests)
    assert [answer(client, LONG) for _ in range(3)] == ["small"] * 3
    assert len(sides.strong.requests) == before + 1  # a side that has failed is tried last
    sides.strong.status = 200
    stop(sides.weak)
    assert answer(client, SHORT) == "large"
    stop(sides.strong)
    with pytest.raises((openai.InternalServerError, openai.APIConnectionError)):
        ask(client, SHORT)


@pytest.mark.parametrize("breaks", ["short of its length", "quietly"])
def test_a_stream_is_passed_on_as_it_comes_and_a_break_is_an_error(served, sides, breaks):
    sides.strong.goes_on.clear()
    stream = ask(served, LONG, stream=True)
    assert next(stream).choices[0].delta.content == "large"
    assert stream.response.headers["X-Offbeat-Side"] == "strong"
    sides.strong.goes_on.set()
    assert [*stream] == []
    sides.strong.breaks = breaks
    with pytest.raises(openai.APIError, match="strong model broke off"):
        list(ask(served, LONG, stream=True))
    assert ask(served, LONG, stream=True).response.headers["X-Offbeat-Fallback"] == "true"


def test_keys_and_bad_requests(served, sides):
    assert [model.id for model in served.models.list()] == [MODEL, "router-random-0.5"]
    with pytest.raises(openai.AuthenticationError):
        ask(served.with_options(api_key="other"), SHORT)
    assert answer(served, SHORT) == "small"
    assert [key for key, _ in sides.weak.requests] == [None]  # the caller's key stays here
    sides.weak.status = 401
    with pytest.raises(openai.InternalServerError, match="answers the router with HTTP 401"):
        ask(served, SHORT)
    sides.weak.status = sides.strong.status = 429
    with pytest.raises(openai.RateLimitError):
        ask(served, SHORT)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for body in (b"", b"[]", b"{}", b'{"messages": 1}', b'{"a":' * 10**5, b'{"\xff": 1}'):
        headers = {"Authorization": f"Bearer {served.api_key}"}
        with pytest.raises(urllib.error.HTTPError, match="400"):
            opener.open(urllib.request.Request(f"{served.base_url}chat/completions", body, headers))
    with pytest.raises(openai.BadRequestError, match="content-encoding"):
        ask(served, SHORT, extra_headers={"Content-Encoding": "gzip"})


def test_the_client_with_async_sides(sides):
    async def streamed():
        return [c.choices[0].delta.content async for c in await ask(client, LONG, stream=True)]

    client, sides.strong.status = in_process(sides, openai.AsyncOpenAI), 429
    assert client.route(LONG, "length", 0.5) == "large" and asyncio.run(streamed()) == ["small"]


@pytest.mark.sglang
def test_the_example_streams_from_two_real_engines(tmp_path, model_dir, sglang_python):
    job = tiny_job(model_dir, write_tasks(tmp_path / "tasks.jsonl", 200))
    job = [item for item in job if not item.startswith("train.steps")]
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(network.reserve_port()).getsockname()[1] for _ in range(3)]
        env = os.environ | {"HALF": "1", "PORTS": " ".join(map(str, ports))}
        env["OFFBEAT_SGLANG_PYTHON"] = sglang_python
        env["PATH"] = f"{os.path.dirname(OFFBEAT[0])}:{env['PATH']}"  # noqa: PTH120
        command = ["bash", ROOT / "examples/route.sh", tmp_path / "out", *job]
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    assert output.stdout.count("model says") == 11
    for side in ("weak", "strong"):
        asked = (tmp_path / f"out/{side}.log").read_text().count('/chat/completions HTTP/1.1" 200')
        assert 0 < output.stdout.count(f"the {side} model says") <= asked
    lines = ((p, " ".join(p.info["cmdline"] or ())) for p in psutil.process_iter(["cmdline"]))
    assert not [p for p, line in lines if f"{tmp_path}/out" in line and is_running(p)]
