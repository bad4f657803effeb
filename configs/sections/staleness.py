"""The `staleness` section of the config."""

from typing import Annotated, Literal

from msgspec import Meta

from offbeat.configs.sections.base import Positive, Section


class StalenessConfig(Section, frozen=True):
    """How far the weights that sample may lag behind the weights that train."""

    max_lag: Annotated[int, Meta(ge=0, le=1024)] = 1
    """The most steps by which a trained token may be stale. 0 is synchronous training."""
    overdue: Literal["wait", "mask"] = "wait"
    """What a step does about a slow group that would pass `staleness.max_lag`: `wait` for it, or
    with `mask`, train it later on [its tokens within the bound](architecture.md#overdue-groups)."""
    max_kl: Positive | None = None
    """[Lower the lag](architecture.md#the-lag-controller) while `mismatch/kl` is above this."""
    allow_uncorrected: bool = False
    """Accept a method that doesn't correct for stale samples. This is for ablations."""
