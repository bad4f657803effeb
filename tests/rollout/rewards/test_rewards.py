import asyncio

import numpy as np
import psutil
import pytest
import torch

from offbeat import ConfigError, DataError, Episode
from offbeat.configs.schema import Config
from offbeat.configs.sections.data import DataConfig
from offbeat.configs.sections.rollout import RolloutConfig
from offbeat.rollout.data.tasks import make_task
from offbeat.rollout.rewards import worker
from offbeat.rollout.rewards.pool import RewardPool
from offbeat.rollout.rewards.protocol import RewardCall, to_result
from offbeat.rollout.rewards.spec import check_answers
from offbeat.rollout.user_code.named_code import check_name
from offbeat.rollout.workers import handle
from offbeat.rollout.workers.protocol import WorkerSetup
from tests.support.running import REWARDS, assert_all_end


def load(reward):
    return worker.load(WorkerSetup(reward, Config(), None))


def call(completion, answer="1", in_reasoning=False, **row):
    task = make_task("here", {"prompt": "?", "answer": answer, **row}, 0, DataConfig())
    return RewardCall(completion, task, Episode("stop", 1, 1, []), in_reasoning)


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "expected"),
    [
        ("number", "Of 59, 63 and 15 it is 63.", "63", True),
        ("number", "63, not 59", "59", False),
        ("number", "59,63", 63, True),
        ("number", "It costs $1,200.00!", "Add 5 and 7.\n#### 1,200", True),
        ("number", r"\boxed{1{,}200}", 1200.0, True),
        ("number", "1,2000", "2000", True),
        ("number", "from 10-5", "5", True),
        ("number", "x = -5", "5", False),
        ("number", "a loss of -$5", "-5", True),
        ("number", "\N{MINUS SIGN}.5", "-0.50", True),
        ("number", "So...5", "5", True),
        ("number", "0.00001", 1e-5, True),
        ("number", "12345678901234567891", "12345678901234567890", False),
        ("number", r"1\,200 or 1,\!200", "1200", True),
        ("number", "It is \N{EN DASH}7", "-7", True),
        ("number", "0.1", float(np.float32(0.1)), True),
        ("exact", "4", 4.0, True),
        ("exact", "paris", "['Paris', 'paris']", True),
        ("math", r"\boxed{0.00001}", 1e-5, True),
        ("number", "no idea", "0", False),
        ("number", "7", ["3", "7"], True),
        ("number", "<think>is it 4?</think>5", "5", True),
        ("number", "<think>it is 5</think>I can't say", "5", False),
        ("number", "<think>it is 5", "5", False),
        ("exact", "<think>hm</think>\n Paris \n", "Paris", True),
        ("exact", "paris", "Paris", False),
        ("math", r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", True),
        ("math", r"\boxed{2x+2}", r"Expand, to get $\boxed{2(x+1)}$.", True),
        ("math", "The answer is 1200", "Some working.\n#### 1,200", True),
        ("math", r"\boxed{3}", r"\sqrt{3}", False),
        ("math", r"<think>\boxed{3}</think>No idea", "3", False),
    ],
)
def test_builtin_rewards(reward, completion, answer, expected):
    assert load(reward)[0](call(completion, answer)) is expected


def test_reasoning_that_the_prompt_opened_is_ignored():
    scorer, _ = load("number")
    assert not scorer(call("it may be 1", in_reasoning=True))
    assert scorer(call("hm</think>1", in_reasoning=True))


def test_what_counts_as_a_number():
    for value in (True, 1, np.float32(1), np.bool_(True), torch.tensor(1.0)):
        assert to_result(value).reward == 1
    assert to_result({"a": 1, "b": 0.5}).reward == 1.5
    result = to_result({"reward": 1, "length": 300})
    assert (result.reward, result.signals) == (1, {"length": 300})
    for value in ({}, {"a": None}, {"a": float("nan")}, [1], "1", 1e200):
        with pytest.raises((TypeError, ValueError)):
            to_result(value)


def test_rewards_and_answers_are_checked_up_front(tmp_path):
    (tmp_path / "bad.py").write_text("x = 1\ndef f(:\n")
    for reward, message in [
        ("numbr", "Use number, exact, math, .* or FILE.py:FUNCTION"),
        ("mine.py", "Use mine.py:FUNCTION"),
        (f"{tmp_path}/none.py:f", "can't read"),
        (f"{tmp_path}/bad.py:f", "line 2"),
        (f"{REWARDS}:leters", "Did you mean letters"),
    ]:
        with pytest.raises(ConfigError, match=message):
            check_name("reward", reward)
    for answer, message in [
        (None, "has no answer"),
        ("Paris", "one number"),
        ("3,5", "one number"),
    ]:
        with pytest.raises(DataError, match=message):
            check_answers("number", call("", answer).task)


def test_an_answer_for_number_must_mean_its_number():
    for answer in ("$1,200.50", "-3", "12%", "5 km/h", r"$\boxed{7}$", "x = 4", "The answer is 4."):
        check_answers("number", call("", answer).task)
    for answer, reply in [("3 million", "3,000,000"), ("1½", "1.5"), ("1/2", "0.5")]:
        check_answers("number", call("", answer).task)
        assert load("number")[0](call(reply, answer))
    for answer in ("#DIV/0!", "(7)", "7-", r"\sqrt{2}", r"2\pi", "5k", "5m", "1/0", [1, 2]):
        with pytest.raises(DataError, match="one number"):
            check_answers("number", call("", answer).task)


def score_all(function, calls, warm_up=0, **settings):
    async def run():
        pool = RewardPool(
            WorkerSetup(f"{function}", Config(rollout=RolloutConfig(**settings)), None)
        )
        await pool.start()
        for _ in range(warm_up):
            await pool.score(call("fine"))
        results = await asyncio.gather(*map(pool.score, calls))
        results.append(await pool.score(call("fine")))
        await pool.close()
        return results

    return asyncio.run(run())


FAULTS = {
    "raise": "ValueError: it went wrong",
    "spin": "timed out",
    "child": "timed out",
    "exit": "exited with code 3",
    "quit": "SystemExit",
    "nan": "returned nan",
    "inf": "returned inf",
    "none": "returned None",
    "text": "returned '1'",
}


@pytest.mark.parametrize(
    ("function", "faults", "healthy", "warm_up"),
    [
        ("unruly", FAULTS, ["fine", "print", "signal"], 200),  # so that they start as one batch
        ("unruly_async", FAULTS | {"wait": "timed out"}, ["fine", "print"], 0),
    ],
)
def test_a_faulty_call_fails_alone(tmp_path, monkeypatch, function, faults, healthy, warm_up):
    monkeypatch.setattr(handle, "_ASYNC_GRACE_S", 0.5)
    pid_file = tmp_path / "pid"
    words = [word for fault in faults for word in (fault, *healthy)]
    before = set(psutil.Process().children(recursive=True))
    calls = [call(word, pid_file=str(pid_file)) for word in words]
    results = score_all(
        f"{REWARDS}:{function}", calls, warm_up, reward_timeout_s=1, reward_workers=4
    )
    for word, result in zip([*words, "fine"], results, strict=True):
        if word in faults:
            assert faults[word] in result.failure
        else:
            assert (result.reward, result.failure) == (1, None)
    assert_all_end(set(psutil.Process().children(recursive=True)) - before)
    grandchild = int(pid_file.read_text())
    assert_all_end([psutil.Process(grandchild)] if psutil.pid_exists(grandchild) else [])


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_missing_column_is_shown_in_the_users_line_with_the_real_ones(tmp_path, kind):
    (tmp_path / "mine.py").write_text(f"{kind} f(completion, task):\n    return task['label']\n")
    failure = score_all(f"{tmp_path}/mine.py:f", [call("", Label="1")])[0].failure
    assert failure.count("File ") == 2 and 'mine.py", line 2' in failure.splitlines()[1]
    assert "KeyError: 'label'\nThe row's columns: 'prompt', 'answer', 'Label'" in failure


def test_each_call_of_a_batch_gets_its_own_result():
    calls = [call("a" * count + "B") for count in range(300)]
    results = score_all(f"{REWARDS}:letters", calls, warm_up=200)
    assert [result.reward for result in results[:-1]] == [n / (n + 1) for n in range(300)]


def test_slow_calls_leave_their_batch_and_are_made_once(tmp_path):
    (tmp_path / "reward.py").write_text(
        "import os, time\n"
        "def f(completion, task):\n"
        "    if completion != 'fine':\n"
        "        time.sleep(0.3)\n"
        "        with open(task['log'], 'a') as log: print(completion, os.getpid(), file=log)\n"
        "    return 1\n"
    )
    calls = [call(str(number), log=str(tmp_path / "log")) for number in range(6)]
    score_all(f"{tmp_path}/reward.py:f", calls, warm_up=200, reward_workers=3)
    made = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert sorted(text for text, _ in made) == [*"012345"] and len({pid for _, pid in made}) > 1


def test_async_calls_overlap_and_the_file_may_import_its_neighbours(tmp_path):
    (tmp_path / "helper.py").write_text("import asyncio\nALL_HERE = asyncio.Barrier(50)")
    (tmp_path / "random.py").write_text(
        "from helper import ALL_HERE\n"
        "async def f(completion, task):\n"
        "    return completion == 'fine' or await ALL_HERE.wait()\n"
    )
    results = score_all(f"{tmp_path}/random.py:f", [call("")] * 50, reward_workers=1)
    assert sorted(result.reward for result in results[:50]) == [*range(50)]


@pytest.mark.parametrize(
    ("source", "message"),
    [("import absent\nf = 1", "No module named 'absent'"), ("def f(text): ...", "must take")],
)
def test_a_file_that_fails_to_load_is_a_config_error(tmp_path, source, message):
    (tmp_path / "reward.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        score_all(f"{tmp_path}/reward.py:f", [])
