"""Decides whether a round's new policy and world model replace the best so far."""

import numpy as np

from offbeat.configs.sections.improve import ImproveConfig
from offbeat.improving.records import Comparison, Figures, Playout

_FLIPS = 2**16  # all of them for up to 16 tasks that differ, and otherwise a sample
_SLACK = 1e-9  # for rounding


def compare(before: list[Playout], after: list[Playout]) -> Comparison:
    gains = [new.score - old.score for old, new in zip(before, after, strict=True)]
    return Comparison(Figures.of(before), Figures.of(after), p_value(gains))


def p_value(gains: list[float]) -> float:
    """The p-value of a one-sided sign-flip test: by chance, each task's gain could be a loss."""
    differing, rng = [gain for gain in gains if gain], np.random.default_rng(0)
    is_exact, flipped = 2 ** len(differing) <= _FLIPS, np.zeros(_FLIPS)
    for place, gain in enumerate(differing):
        flips = np.arange(_FLIPS) >> place & 1 if is_exact else rng.integers(2, size=_FLIPS)
        flipped[1:] += gain * flips[1:]  # the first stays as it was seen
    return float(np.mean(flipped <= _SLACK * max(map(abs, differing), default=0)))


def is_better(comparison: Comparison, config: ImproveConfig) -> bool:
    return comparison.gain >= config.min_gain - _SLACK


def objection(dev: Comparison, config: ImproveConfig) -> str | None:
    """Return why the challenger is rejected, or None if it is promoted."""
    if not is_better(dev, config):
        return f"its gain is below improve.min_gain={config.min_gain:g}"
    if dev.p_value > config.significance:
        return f"its gain may be chance, at improve.significance={config.significance:g}"
    # An incumbent that never acts costs nothing, and is no measure.
    if dev.before.cost and dev.after.cost > config.max_cost_ratio * dev.before.cost + _SLACK:
        return f"it costs more than improve.max_cost_ratio={config.max_cost_ratio:g} allows"
    return None
