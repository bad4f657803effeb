"""Rewards for the tests. The faulty ones stand in for users' code that misbehaves."""

import asyncio
import os
import random
import signal
import subprocess
import time
from pathlib import Path


def letters(completion, task):
    """The share of lower-case letters: dense, so that a tiny model learns it in a few steps."""
    return sum(character.islower() for character in completion) / max(1, len(completion))


def named(completion, task, episode):
    assert episode.transcript[-1] == {"role": "assistant", "content": completion}
    if task.get("id") == "t5":
        raise ValueError("row five is broken")
    return {
        "letters": letters(completion, task),
        "stopped": 0.01 * (episode.finish_reason == "stop"),
    }


async def slow(completion, task):
    """Every fifth task takes as long as several steps."""
    await asyncio.sleep(1.0 if task["answer"] % 5 == 0 else 0)
    return letters(completion, task)


async def slower(completion, task):
    await asyncio.sleep(3 if task["answer"] % 5 == 0 else 0)
    return letters(completion, task)


async def staggered(completion, task):
    """Every third task gives no gradient, and groups finish one by one."""
    await asyncio.sleep(0.1 * (task["answer"] % 4))
    return letters(completion, task) if task["answer"] % 3 else 1.0


async def gated(completion, task):
    """A task that names a metrics file waits until that has enough steps."""
    while "metrics" in task and _steps_in(Path(task["metrics"])) < task["until_step"]:
        await asyncio.sleep(0.05)
    return letters(completion, task)


def _steps_in(metrics):
    return metrics.read_text().count("\n") if metrics.exists() else 0


def broken(completion, task):
    return task["no such column"]


def unruly(completion, task):
    """Does what the completion says."""
    match completion:
        case "raise":
            raise ValueError("it went wrong")
        case "spin":
            while True:
                pass
        case "exit":
            os._exit(3)
        case "quit":
            raise SystemExit(0)
        case "signal":
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            return asyncio.run(asyncio.sleep(0, 1))
        case "print":
            print("noise")
            return 1
        case "child":
            child = subprocess.Popen(["sleep", "600"])
            with open(task["pid_file"], "w") as file:  # noqa: PTH123
                file.write(str(child.pid))
            time.sleep(600)
    return {"nan": float("nan"), "inf": float("inf"), "none": None, "text": "1"}.get(completion, 1)


async def unruly_async(completion, task):
    await asyncio.sleep(600 if completion == "wait" else 0.05)
    return unruly(completion, task)


def often_flat(completion, task):
    """Two tasks in three earn nothing, whatever the answer."""
    return letters(completion, task) if task["answer"] % 3 == 0 else 0


def lower_case(completion, task):
    return float(completion.islower())


def nothing(completion, task):
    return 0


def luck(completion, task):
    """It can't be learnt."""
    return random.Random(f"{task.get('id', task)} {completion}").random()


def three_letters(completion, task):
    """A dead end: it is soon at its best, and that doesn't pass."""
    return sum(character in "abc" for character in completion) / 24


def lucky_if_finished(completion, task, episode):
    return (episode.finish_reason == "stop") * luck(completion, task)


def loud_and_quiet(completion, task):
    return {"luck": luck(completion, task), "letters": letters(completion, task) / 1000}


def by_verb(completion, task):
    """Tasks to copy are trivial, and those to prove are hopeless."""
    return {"Copy": 1, "Prove": 0}.get(task["prompt"].split()[0], luck(completion, task))
