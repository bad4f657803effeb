"""The `engine` section: the inference servers."""

from typing import Annotated, Literal

from msgspec import Meta, field

from offbeat.configs.sections.base import Count, Section, Text


class EngineConfig(Section, frozen=True):
    kind: Literal["embedded", "sglang"] = "embedded"
    """Set by the group."""
    count: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """Engines to start. Default: 1 + `eval.engines`, one more for a teacher, or as many as the free
    GPUs hold."""
    tp: Count = 1
    """Tensor parallelism of each SGLang server."""
    ep: Count = 1
    """Expert parallelism of each SGLang server. It must divide `engine.tp`."""
    colocate: bool = False
    """SGLang and the learner share all GPUs, and take turns with the memory."""
    nodes: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """Nodes that each SGLang server spans. Default: the fewest that hold `engine.tp`."""
    python: Text | None = None
    """The interpreter that has SGLang. Default: this interpreter."""
    urls: list[Text] = field(default_factory=list)
    """SGLang servers that run already."""
    args: list[str] = field(default_factory=list)
    """Further SGLang flags. The embedded engine takes `--max-total-tokens` and
    `--max-running-requests` (256 on a GPU, 64 on a CPU)."""
    max_episodes: Count = 512
    """Episodes in flight on one engine."""
    nice: Annotated[int, Meta(ge=0, le=19)] = 0
    """The embedded engine's niceness. Above 0 it gives way to the learner on shared cores, and to
    other jobs too."""
