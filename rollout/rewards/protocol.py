"""The messages between an actor and its reward workers, and what a user's reward may return."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from offbeat.rollout.api import Episode
from offbeat.rollout.data.messages import THINK_START
from offbeat.rollout.data.tasks import DataTask
from offbeat.rollout.rewards.builtin import without_reasoning
from offbeat.rollout.sandboxes.client import SandboxAccess

MAX_SIGNALS = 256
MAX_REWARD = 1e15  # far above real use, and small enough that sums and squares stay finite


class RewardCall(Struct, frozen=True):
    """A request to score one episode."""

    completion: str
    task: DataTask
    episode: Episode
    starts_in_reasoning: bool = False  # the prompt opened a reasoning block
    sandbox: SandboxAccess | None = None

    @property
    def reply(self) -> str:
        """The completion without its reasoning."""
        return without_reasoning(THINK_START * self.starts_in_reasoning + self.completion)


class RewardResult(Struct, frozen=True):
    """An episode's reward and the further numbers to log, or why scoring failed."""

    reward: float = 0.0
    signals: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


def to_result(value: Any) -> RewardResult:
    """Reads a number, or a dict. Its `reward` counts, or else its `score`, or else its sum."""
    if not isinstance(value, Mapping):
        return RewardResult(_number(value))
    if not 0 < len(value) <= MAX_SIGNALS:
        raise ValueError(f"the reward returned {len(value)} named numbers, not 1 to {MAX_SIGNALS}")
    total = next((name for name in ("reward", "score") if name in value), None)
    if total is None:
        signals = {str(name): _number(item) for name, item in value.items()}
        return RewardResult(sum(signals.values()), signals)
    # As in verl, the other entries are only for the log, and may be texts such as `pred`.
    signals = {}
    for name, item in value.items():
        if name != "reward":
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                signals[str(name)] = _number(item)
    return RewardResult(_number(value[total]), signals)


def _number(value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"the reward returned {value!r:.200}, which is not a number")
    if math.isnan(number := float(value)) or abs(number) > MAX_REWARD:
        raise ValueError(f"the reward returned {number}, not a number within ±{MAX_REWARD:g}")
    return number
