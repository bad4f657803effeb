"""The `eval` section: when and how the model is evaluated."""

from typing import Annotated

from msgspec import Meta

from offbeat.configs.sections.base import Count, CountOrZero, Number, Portion, Samples, Section


class EvalConfig(Section, frozen=True):
    every: CountOrZero = 0
    """Steps between evaluations. The end is always evaluated."""
    at_start: bool = True
    """Evaluate the starting model too."""
    engines: Annotated[int, Meta(ge=0, le=4096)] = 0
    """How many of the run's engines only evaluate. Without any, an evaluation holds back the next
    sync."""
    samples_per_prompt: Samples = 1
    """Samples for the mean and for pass@k."""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """Of evaluations, where 0 is greedy. Default: 0 for one sample, else the rollout's."""
    top_p: Portion = 1.0
    """Of evaluations."""
    max_new_tokens: Count | None = None
    """Token budget of an evaluated episode. Default: the rollout's."""
    pass_reward: Number = 1.0
    """A sample passes with this reward or more."""
