"""The `improve` section of the config."""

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
from offbeat.configs.sections.marks import MayChange


class ImproveConfig(Section, frozen=True):
    """The rounds of `offbeat improve`. Each explores, trains, and keeps the result if it gains."""

    adapter: Text | None = None
    """The task domain: `code_repair`, `gui`, `protocols`, `reactions` or `FILE.py:CLASS`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the adapter's constructor."""
    dev_fraction: Share = 0.2
    """The share of tasks that judge each round, unless `data.eval` names `dev` and `test` files."""
    test_fraction: Share = 0.2
    """The share of tasks that are held out for one test, after the last round."""
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 3
    """The number of rounds, up to 1,000."""
    budget: Annotated[int, Meta(ge=1, le=1_000_000)] = 256
    """The most real evaluations that a round may explore with. Scoring is extra, and `--dry-run`
    counts it."""
    turns: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """The most actions in an episode. Default: the adapter's."""
    candidates: Samples = 8
    """The number of replies that the policy samples for each state."""
    select: Samples = 1
    """The number of candidates that are evaluated at each turn while exploring."""
    guidance: NonNegative = 2.0
    """The world model's weight beside the policy's log-probability. 0 turns the world model off."""
    epochs: Annotated[int, Meta(ge=1, le=1000)] = 2
    """The number of passes that the policy makes over a round's training data."""
    min_gain: Positive = 0.02
    """The least gain in mean development score, in its own unit, to keep a round or world model."""
    significance: Portion = 0.05
    """The largest p-value at which a round is promoted."""
    max_cost_ratio: Positive = 1.2
    """The largest factor by which an episode's mean cost may grow in a promoted round."""
    at_once: MayChange[Annotated[int, Meta(ge=1, le=1024)]] = 4
    """The most evaluations that run at the same time."""
    timeout_s: MayChange[Seconds] = 600.0
    """The time limit for one call of the adapter."""
