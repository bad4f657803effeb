"""The `checkpoint` section: when to save, and what to keep."""

from typing import Annotated

from msgspec import Meta

from offbeat.configs.sections.base import CountOrZero, Section


class CheckpointConfig(Section, frozen=True):
    every: CountOrZero = 0
    """Steps between [checkpoints](checkpoints.md), or 0 for never."""
    minutes: Annotated[float, Meta(ge=0, le=1e6)] = 15.0
    """Time between checkpoints, or 0 for never."""
    keep: CountOrZero = 2
    """How many of the last to keep. 0 turns all checkpoints off."""
    keep_best: bool = True
    """Also save each evaluated step, and keep the best."""
