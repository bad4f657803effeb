"""An adapter that gives skyrl-gym's environments our `reset` and `step` methods."""

import dataclasses
import importlib
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from offbeat.configs.sections.rollout import RolloutConfig
from offbeat.rollout.api import Task
from offbeat.rollout.sandboxes.client import Sandbox

_RUN_CODE = ("lcb", "searchcode", "text2sql")  # environments that run code which the model wrote
_DEFAULTS = {"search": ("search", "SearchEnvConfig"), "text2sql": ("sql", "Text2SQLEnvConfig")}


class SkyRL:
    """Wraps `kind`, a user's BaseTextEnv. If `kind` is SkyRL, the row's `env_class` decides."""

    def __init__(self, kind: Any, env_args: dict[str, Any], rollout: RolloutConfig) -> None:
        self._kind, self._env_args, self._rollout = kind, env_args, rollout

    def reset(self, task: Task, sandbox: Sandbox) -> list[dict[str, Any]]:
        from omegaconf import OmegaConf

        own = ("prompt", "env_class")
        extras = {key: value for key, value in task.items() if key not in own and value is not None}
        extras.setdefault("extra_info", {})
        if self._rollout.max_turns:
            extras["max_turns"] = self._rollout.max_turns
        name = task.get("env_class") if self._kind is SkyRL else None
        settings = _default_settings(name) | self._env_args
        if name in _RUN_CODE:
            job = {"name": name, "settings": settings, "extras": extras, "messages": task.messages}
            self._env: Any = _Replayed(sandbox, job, self._rollout.reward_timeout_s)
        elif name:
            import skyrl_gym

            self._env = skyrl_gym.make(name, env_config=OmegaConf.create(settings), extras=extras)
        else:
            self._env = self._kind(env_config=OmegaConf.create(settings), extras=extras)
        return self._env.init(task.messages)[0]

    def step(self, text: str) -> tuple[Any, float, bool]:
        output = self._env.step(text)
        return output["observations"], output["reward"] or 0.0, output["done"]

    def metrics(self) -> dict[str, float]:
        return {k: v for k, v in self._env.get_metrics().items() if isinstance(v, int | float)}

    def close(self) -> None:
        if hasattr(self, "_env"):
            self._env.close()


class _Replayed:
    """An environment that runs in the sandbox. Each step restarts it and repeats earlier steps."""

    def __init__(self, sandbox: Sandbox, job: dict[str, Any], timeout_s: float) -> None:
        self._sandbox, self._job, self._timeout_s = sandbox, job, timeout_s
        self._actions: list[str] = []
        self._metrics: dict[str, float] = {}

    def init(self, messages: Any) -> tuple[Any, None]:
        output = self._replay()
        if isinstance(output, str):
            raise RuntimeError(f"{self._job['name']} can't start in the sandbox: {output}")
        return output["observations"], None

    def step(self, text: str) -> dict[str, Any]:
        """Takes a step. The environment did start, so a failure now is blamed on the model."""
        self._actions.append(text)
        output = self._replay()
        if isinstance(output, str):
            return {"observations": [], "reward": 0.0, "done": True}
        self._metrics = output["metrics"]
        return output

    def get_metrics(self) -> dict[str, float]:
        return self._metrics

    def close(self) -> None:
        pass

    def _replay(self) -> dict[str, Any] | str:
        script = Path(__file__).with_name("skyrl_replay.py").read_text()
        job = json.dumps(self._job | {"actions": self._actions}, default=str)
        command = shlex.join([sys.executable, "-c", script, "/tmp/step.json"])
        result = self._sandbox.run(f"rm -f /tmp/step.json; {command}", self._timeout_s, stdin=job)
        try:
            return json.loads(self._sandbox.read("/tmp/step.json"))
        except (OSError, ValueError):
            return result.stderr[-2000:] or "it gave no result"


def _default_settings(name: str | None) -> dict[str, Any]:
    if name not in _DEFAULTS:
        return {}
    package, kind = _DEFAULTS[name]
    module = importlib.import_module(f"skyrl_gym.envs.{package}.env")
    return dataclasses.asdict(getattr(module, kind)())
