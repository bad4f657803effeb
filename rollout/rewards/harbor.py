"""`reward=harbor`: a task's own test script scores what the agent left in the sandbox."""

import contextlib
import json
from pathlib import Path

from offbeat.configs.sections.rollout import RolloutConfig
from offbeat.rollout.api import Episode, Task, evaluator
from offbeat.rollout.data.harbor import verifier_env
from offbeat.rollout.rewards.code import seconds_for_tests
from offbeat.rollout.rewards.protocol import to_result
from offbeat.rollout.sandboxes.client import AsyncSandbox

# The agent may have written a reward or a test of its own.
_CLEAR = "rm -rf /logs/verifier /tests/* /tests/.[!.]* && mkdir -p /logs/verifier /tests"
_TEST = "chmod -R u+x /tests; bash /tests/test.sh"


@evaluator
async def harbor(
    task: Task, episode: Episode, sandbox: AsyncSandbox, rollout: RolloutConfig
) -> dict[str, float]:
    """Runs the tests. No result scores 0, or an agent could escape its score by breaking them."""
    folder = Path(task["tests_folder"])
    files = filter(Path.is_file, folder.rglob("*"))
    tests = {f"/tests/{path.relative_to(folder)}": path.read_bytes() for path in files}
    tests["/tests/test.sh"] = tests["/tests/test.sh"].replace(b"\r\n", b"\n")
    env = verifier_env(task.get("tests_env") or {})
    with contextlib.suppress(OSError, ValueError, TypeError):
        if (await sandbox.run(_CLEAR)).exit_code == 0:
            for path, content in tests.items():
                await sandbox.write(path, content)
            timeout_s = seconds_for_tests(task["tests_timeout_s"], rollout)
            if not (await sandbox.run(_TEST, timeout_s, env)).timed_out:
                result = to_result(await _written(sandbox))
                return {**result.signals, "reward": result.reward, "no_result": 0}
    return {"reward": 0, "no_result": 1}


async def _written(sandbox: AsyncSandbox) -> object:
    """The reward that the tests wrote. As in Harbor, reward.json wins over reward.txt."""
    try:
        return json.loads(await sandbox.read("/logs/verifier/reward.json"))
    except OSError:
        return float(await sandbox.read("/logs/verifier/reward.txt"))
