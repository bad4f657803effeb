"""Domains for the tests. They stand in for a costly service, and keep a bill."""

import json
import os
import signal
import time
from pathlib import Path

import offbeat


class Guess(offbeat.Adapter):
    """The row's `want` is right, and the state doesn't show it."""

    def __init__(self, bill):
        self.bill, self.calls = Path(bill), 0

    def start(self, task):
        return f"Guess {task['id']}"

    def evaluate(self, task, path, action):
        self.calls += 1
        if self.calls == int(os.environ.get("DIE_AT_CALL", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        with self.bill.open("a") as bill:
            bill.write(json.dumps([task["id"], action]) + "\n")
        score = float(action == task["want"])
        return offbeat.Feedback(f"score: {score}", score, cost=task.get("price", 1) ** score)


class Pick(Guess):
    def actions(self, task):
        return [*"abcdef"]


class Broken(Pick):
    def evaluate(self, task, path, action):
        return offbeat.Feedback("", float("nan"))


class Indebted(Pick):
    def evaluate(self, task, path, action):
        return offbeat.Feedback("", -1)


class Losing(Pick):
    """Every score is below 0, and waiting earns none."""

    worst = -3

    def actions(self, task):
        return ["a", "b", "wait"]

    def evaluate(self, task, path, action):
        return offbeat.Feedback(action, {"a": -1, "b": -2}.get(action))


class FailsBesideOthers(Pick):
    def evaluate(self, task, path, action):
        if task["id"].endswith("-1"):
            raise OSError("the instrument is jammed")
        time.sleep(0.5)
        return super().evaluate(task, path, action)


class Opaque(Pick):
    def tasks(self, rows):
        return [object() for _ in rows]
