"""A built-in task environment of `offbeat improve`: `improve.adapter=code_repair`."""

import re

from offbeat.improving.api import Adapter, Feedback, Row
from offbeat.rollout.rewards.code import failure_of, tested_names
from offbeat.rollout.rewards.code_blocks import code_in
from offbeat.rollout.sandboxes.client import AsyncSandbox


class CodeRepair(Adapter):
    """Has the policy revise code until its tests pass, in a sandbox."""

    columns = ("code", "test")
    turns = 3

    def tasks(self, rows: list[Row]) -> list[dict[str, str]]:
        return [{name: row.text(name).rstrip() for name in self.columns} for row in rows]

    def start(self, task: dict[str, str]) -> str:
        return (
            f"```python\n{task['code']}\n```\nThis code fails these tests:\n"
            f"```python\n{task['test']}\n```\nMend the code. Reply with one Python block."
        )

    def read(self, reply: str, state: str) -> str | None:
        return code_in(reply, re.findall(r"\bdef (\w+)", state)).strip("\n").rstrip() or None

    async def evaluate(
        self, task: dict[str, str], path: list[str], action: str, sandbox: AsyncSandbox
    ) -> Feedback:
        tests = [task["test"]]
        failure = await failure_of([action], tests, sandbox, None, tested_names(tests))
        if failure is None:
            return Feedback("The tests pass.", 1.0, done=True)
        error = failure.splitlines()[-1][:500]
        return Feedback(error, 0.0, f"{self.start(task | {'code': action})}\nIts error: {error}")
