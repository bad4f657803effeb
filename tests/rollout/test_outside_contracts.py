"""Judges, proxies, Harbor, reasoning-gym and skyrl-gym, as their own sources define them."""

import json
import os
import sqlite3
import subprocess
import sys

import pytest

from offbeat import DataError
from offbeat.rollout.data import harbor
from offbeat.runtime.proxies import proxy_for
from tests.commands.test_eval import evaluate, last_text  # noqa: F401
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


def harbor_task(folder, settings, script="true"):
    (folder / "tests").mkdir(parents=True)
    (folder / "task.toml").write_text(settings)
    (folder / "instruction.md").write_text("Nothing to do.")
    (folder / "tests/test.sh").write_text(script)
    return folder


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ('[verifier.environment]\ndocker_image = "x"', "verifier.environment"),
        ("[verifier.environment]", "verifier.environment"),
        ('[verifier]\nenvironment_mode = "separate"', "verifier.environment_mode"),
        ('[verifier.env]\nKEY = "${OFFBEAT_TEST_UNSET}"', "OFFBEAT_TEST_UNSET"),
        ('[environment.env]\nA = "b"', "environment.env"),
        ('[[steps]]\nname = "one"', "steps"),
    ],
)
def test_a_harbor_setting_that_cannot_be_followed_is_refused(tmp_path, settings, named):
    with pytest.raises(DataError, match=named):
        [*harbor.rows([harbor_task(tmp_path, settings)])]


@pytest.mark.sandbox
def test_harbors_verifier_gets_its_variables_and_json_wins(evaluate, tmp_path, monkeypatch):
    monkeypatch.setenv("OURS", "7")
    settings = '[verifier.env]\nA = "0."\nB = "${OURS}"\nC = "${OFFBEAT_TEST_UNSET:-5}"'
    script = 'cd /logs/verifier; echo 0 >reward.txt; echo "{\\"reward\\": $A$B$C}" >reward.json'
    task = harbor_task(tmp_path / "task", settings, script)
    assert evaluate(last_text, task, "benchmark=harbor")["score"] == 0.75


def test_reasoning_gyms_rows_do_not_depend_on_the_hash_seed():
    source = "reasoning-gym:ransom_note?size=20"
    program = (
        f"from offbeat.rollout.data.reasoning_gym import rows; print(*rows({source!r}, 'test'))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "02"
    )
    assert first == second and first.count(b"'generator'") == 20


@pytest.mark.sandbox
def test_reasoning_gym_scores_its_answers_under_another_hash_seed(evaluate, monkeypatch):
    from offbeat.rollout.data.reasoning_gym import rows

    source = "reasoning-gym:polynomial_multiplication?size=3"
    answers = {row["question"]: row["answer"] for row in rows(source, "test")}
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    figures = evaluate(lambda asked: f"<answer>{answers[last_text(asked)]}</answer>", source)
    assert (figures["score"], figures["episodes"]) == (1, 3)


@pytest.mark.sandbox
def test_skyrls_text2sql_gets_the_reply_with_its_reasoning(tmp_path):
    import offbeat
    from tests.support.tiny import make_scripted_model

    (folder := tmp_path / "data/spider/database/d").mkdir(parents=True)
    with sqlite3.connect(folder / "d.sqlite") as database:
        database.execute("CREATE TABLE t (a)")
    reply = "<think>Select one.</think><solution>SELECT 1</solution>"
    row = {"prompt": "q", "env_class": "text2sql", "db_id": "d", "data": "spider"}
    result = offbeat.evaluate(
        f"run.dir={tmp_path}/eval",
        model=make_scripted_model(tmp_path / "model", [[reply]]),
        data=[row | {"reward_spec": {"ground_truth": "SELECT 1"}}],
        env="skyrl",
        harness={"env_args": {"db_path": str(tmp_path / "data")}},
        sandbox={"mounts": [tmp_path / "data"]},
    )
    assert [figures["score"] for figures in result["sets"].values()] == [1]
