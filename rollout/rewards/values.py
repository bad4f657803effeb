"""Checks and converts the value that a user's reward returns."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from offbeat.rollout.rewards.protocol import Result

MAX_SIGNALS = 256
MAX_REWARD = 1e15  # far above real use, and small enough that sums and squares stay finite


def to_result(value: Any) -> Result:
    """Reads a number, or a dict. Its `reward` counts, or else its `score`, or else its sum."""
    if not isinstance(value, Mapping):
        return Result(_number(value))
    if not 0 < len(value) <= MAX_SIGNALS:
        raise ValueError(f"the reward returned {len(value)} named numbers, not 1 to {MAX_SIGNALS}")
    total = next((name for name in ("reward", "score") if name in value), None)
    if total is None:
        signals = {str(name): _number(item) for name, item in value.items()}
        return Result(sum(signals.values()), signals)
    # As in verl, the other entries are only for the log, and may be texts such as `pred`.
    signals = {}
    for name, item in value.items():
        if name != "reward":
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                signals[str(name)] = _number(item)
    return Result(_number(value[total]), signals)


def _number(value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"the reward returned {value!r:.200}, which is not a number")
    if math.isnan(number := float(value)) or abs(number) > MAX_REWARD:
        raise ValueError(f"the reward returned {number}, not a number within ±{MAX_REWARD:g}")
    return number
