"""A built-in task environment of `offbeat improve`: `improve.adapter=protocols`."""

import re
from typing import Any

from offbeat.improving.api import Adapter, Feedback, Row
from offbeat.rollout.user_code.named_code import load_users

_NUMBERING = re.compile(r"^\s*(?:[-*]|(?:step\s*)?\d+[.):])\s+", re.I)


class Protocols(Adapter):
    """Has the policy write a lab protocol, and revise it until the user's checker passes it."""

    columns = ("goal",)
    turns = 2

    def __init__(self, checker: str) -> None:
        """`checker` is FILE.py:FUNCTION, which takes (steps, row) and lists their problems."""
        self._check = load_users("improve.args.checker", checker)

    def tasks(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.text("goal")]

    def start(self, task: Row) -> str:
        return f"{task['goal']}\nWrite the protocol, with one step on each line."

    def read(self, reply: str, state: str) -> str | None:
        steps = (_NUMBERING.sub("", line).strip() for line in reply.splitlines())
        return "\n".join(step for step in steps if step and not step.startswith("```")) or None

    def evaluate(self, task: Row, path: list[str], action: str) -> Feedback:
        problems: Any = self._check(action.splitlines(), task)
        if isinstance(problems, str | bool | int | float | None):
            raise TypeError(f"The checker must give a list of problems, not {problems!r:.60}.")
        if not (problems := [*map(str, problems)]):
            return Feedback("The plan passes.", 1.0, done=True)
        verdict = "\n".join(problems)
        state = f"This plan failed:\n{action}\nIts problems:\n{verdict}\n\n{self.start(task)}"
        return Feedback(verdict, 1 / (1 + len(problems)), state)
