"""The `staleness` section: how far sampling may lag behind training."""

from typing import Annotated, Literal

from msgspec import Meta

from offbeat.configs.sections.base import Positive, Section


class StalenessConfig(Section, frozen=True):
    max_lag: Annotated[int, Meta(ge=0, le=1024)] = 1
    """The most versions that a trained token may be behind. 0 is synchronous."""
    overdue: Literal["wait", "mask"] = "wait"
    """A step waits for a group that is due. With `mask` it doesn't, and the group trains later on
    [its tokens within the bound](architecture.md#overdue-groups)."""
    max_kl: Positive | None = None
    """[Lower the working lag](architecture.md#the-governor) while `mismatch/kl` is above this."""
    allow_uncorrected: bool = False
    """For ablations: accept a method that doesn't correct for lag."""
