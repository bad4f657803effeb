"""`reward=judge`, and the proxy through which it reaches its model."""

import json

import pytest

from offbeat.runtime.proxies import proxy_for
from tests.commands.test_eval import evaluate  # noqa: F401
from tests.support.http_stand_ins import PaidModel, serving

# ruff: noqa: F811


def test_a_judge_behind_a_proxy_that_takes_no_temperature(evaluate, monkeypatch):
    judge, asked_for = PaidModel(lambda asked: "Score: 7"), set()

    def proxy(request, body):
        asked_for.add(request.path)
        if "temperature" in json.loads(body):
            return 400, b'{"error": {"message": "Unsupported value."}}'
        if "max_tokens" in json.loads(body):
            return 400, b'{"error": {"message": "Use max_completion_tokens."}}'
        return judge(request, body)

    with serving(proxy) as url:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", url)
        settings = ("reward=judge", "judge.url=http://judge.invalid/v1", "judge.model=j")
        assert evaluate(str, [{"prompt": "q"}] * 3, *settings)["score"] == pytest.approx(0.7)
    assert asked_for == {"http://judge.invalid/v1/chat/completions"}  # and none of our own calls
    assert len(judge.requests) == 3


def test_which_urls_take_the_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", ".corp.invalid, 10.0.0.0/8")
    assert proxy_for("https://judge.invalid/v1") == "http://proxy.invalid:3128"
    for host in ("a.corp.invalid", "10.1.2.3:8000", "localhost:1", "127.0.0.2", "[::1]:1"):
        assert proxy_for(f"https://{host}/v1") is None
