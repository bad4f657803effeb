"""The `sync` section: how weights reach the engines."""

from typing import Annotated, Literal

from msgspec import Meta

from offbeat.configs.sections.base import Count, Section


class SyncConfig(Section, frozen=True):
    transport: Literal["auto", "broadcast", "delta", "disk"] = "auto"
    """[`broadcast`, `delta` or `disk`](engines.md#syncs). `auto` is `broadcast`, but `disk` with
    LoRA and where learner and engine may share a GPU."""
    bucket_mb: Annotated[float, Meta(gt=0, le=16384)] | None = None
    """What is gathered, received or written to a file at a time. A larger tensor goes alone.
    Default: 512 on GPUs, 64 on a CPU."""
    pause: Literal["retract", "in_place"] = "retract"
    """Running requests recompute their cache after a sync. With `in_place` they keep it."""
    verify_every: Count = 8
    """Each tensor's checksum is compared once in this many syncs. The first two compare all."""
