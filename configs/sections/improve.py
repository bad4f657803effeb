"""The `improve` section: rounds of self-improvement."""

from typing import Annotated, Any

from msgspec import Meta, field

from offbeat.configs.sections.base import (
    NonNegative,
    Portion,
    Positive,
    Samples,
    Seconds,
    Section,
    Share,
    Text,
)


class ImproveConfig(Section, frozen=True):
    adapter: Text | None = None
    """`code_repair`, `gui`, `protocols`, `reactions` or `FILE.py:CLASS`."""
    args: dict[str, Any] = field(default_factory=dict)
    """For the adapter's constructor."""
    dev_fraction: Share = 0.2
    """The share of tasks that judge each round, unless `data.eval.dev` and `data.eval.test` name
    files."""
    test_fraction: Share = 0.2
    """The share that is played once, at the end."""
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 3
    """Up to 1,000."""
    budget: Annotated[int, Meta(ge=1, le=1_000_000)] = 256
    """The most real evaluations that a round explores with. Scoring is extra, and `--dry-run`
    counts it."""
    turns: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """The most steps of an episode. Default: the adapter's."""
    candidates: Samples = 8
    """Replies that the policy samples for a state."""
    select: Samples = 1
    """Candidates that are evaluated at each turn while exploring."""
    guidance: NonNegative = 2.0
    """The world model's weight beside the policy's log-probability. With 0 there is no world
    model."""
    epochs: Annotated[int, Meta(ge=1, le=1000)] = 2
    """Passes of the policy over what it learns from."""
    min_gain: Positive = 0.02
    """The gain in mean development score, in the score's own unit, that a round or a world model
    needs."""
    significance: Portion = 0.05
    """The largest p-value at which a round is promoted."""
    max_cost_ratio: Positive = 1.2
    """The most that an episode's mean cost may grow by in a promoted round."""
    at_once: Annotated[int, Meta(ge=1, le=1024)] = 4
    """Evaluations that run together."""
    timeout_s: Seconds = 600.0
    """For one call of the adapter."""
