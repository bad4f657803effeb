"""`reward=harbor`: a task's own test script scores what the agent left in the sandbox."""

import contextlib
import json
from pathlib import Path

from offbeat.configs.schema import Config
from offbeat.rollout.agents.api import Episode, Task, evaluator
from offbeat.rollout.agents.sandbox_client import AsyncSandbox
from offbeat.rollout.data.harbor import verifier_env
from offbeat.rollout.rewards.code import seconds_for_tests
from offbeat.rollout.rewards.values import to_result

# The agent may have written a reward or a test of its own.
_CLEAR = "rm -rf /logs/verifier /tests/* /tests/.[!.]* && mkdir -p /logs/verifier /tests"
_TEST = "chmod -R u+x /tests; bash /tests/test.sh"


@evaluator
async def harbor(
    task: Task, episode: Episode, sandbox: AsyncSandbox, config: Config
) -> dict[str, float]:
    """No result scores 0. Otherwise an agent could escape its score by breaking the tests."""
    folder = Path(task["tests_folder"])
    tests = {
        f"/tests/{path.relative_to(folder)}": path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }
    tests["/tests/test.sh"] = tests["/tests/test.sh"].replace(b"\r\n", b"\n")
    env = verifier_env(task.get("tests_env") or {})
    with contextlib.suppress(OSError, ValueError, TypeError):
        if (await sandbox.run(_CLEAR)).exit_code == 0:
            for path, content in tests.items():
                await sandbox.write(path, content)
            ran = await sandbox.run(_TEST, seconds_for_tests(task["tests_timeout_s"], config), env)
            if not ran.timed_out:
                result = to_result(await _written(sandbox))
                return {**result.signals, "reward": result.reward, "no_result": 0}
    return {"reward": 0, "no_result": 1}


async def _written(sandbox: AsyncSandbox) -> object:
    """As in Harbor, reward.json wins where there are both."""
    try:
        return json.loads(await sandbox.read("/logs/verifier/reward.json"))
    except OSError:
        return float(await sandbox.read("/logs/verifier/reward.txt"))
