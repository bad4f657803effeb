"""The `lora` section: low-rank adapters."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from offbeat.configs.sections.base import Positive, Section

Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION, MLP = get_args(Projection)[:4], get_args(Projection)[4:]


class LoraConfig(Section, frozen=True):
    rank: Annotated[int, Meta(ge=0, le=4096)] = 0
    """Train adapters of this rank, and freeze the model. With 0 the whole model trains."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by alpha / rank."""
    targets: list[Projection] = field(default_factory=list)
    """A list of some of `q_proj`, `k_proj`, `v_proj`, `o_proj`, `gate_proj`, `up_proj` and
    `down_proj`. A model with experts takes only the first four. Default: all."""
