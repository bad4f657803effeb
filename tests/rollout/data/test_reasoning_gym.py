"""reasoning-gym's rows and scores, which must not depend on Python's hash seed."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.commands.test_eval import evaluate, last_text  # noqa: F401

# ruff: noqa: F811


def test_reasoning_gyms_rows_do_not_depend_on_the_hash_seed():
    source = "reasoning-gym:ransom_note?size=20"
    program = (
        f"from offbeat.rollout.data.reasoning_gym import rows; print(*rows({source!r}, 'test'))"
    )
    command, envs = [sys.executable, "-c", program], ({"PYTHONHASHSEED": seed} for seed in "02")
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            lambda e: subprocess.check_output(command, env=os.environ | e), envs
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
