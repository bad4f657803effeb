"""The `parallel` section: how the learner is split over ranks."""

from typing import Annotated

from msgspec import Meta, field

from offbeat.configs.sections.base import Count, Section


class ParallelConfig(Section, frozen=True):
    tp: Count = 1
    """Tensor parallelism. It must divide the attention heads."""
    pp: Count = 1
    """Pipeline stages."""
    vpp: Count = 1
    """Chunks of layers on each stage, which the schedule interleaves. It needs `parallel.pp` above
    1."""
    cp: Count = 1
    """Context parallelism, by all-to-all over attention heads. tp·cp must divide the heads."""
    ep: Count = 1
    """Ranks that share out a layer's experts. It must divide tp·cp·dp and the number of experts."""
    dp: Annotated[int, Meta(ge=1, le=65536)] | None = None
    """Replicas. Under torchrun it follows from the number of processes. Default: the fewest that
    `parallel.ep` allows."""
    sp: bool = True
    """With `parallel.tp` above 1, also split norms and residuals by token. A mixture of experts
    needs it."""
    stage_layers: list[Count] = field(default_factory=list)
    """The layers of each of the pp·vpp chunks, in the model's order. Default: as even as can be."""
    overlap_grad_reduce: bool = False
    """Reduce gradients over replicas during the last backward pass."""
