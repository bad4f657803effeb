"""What a client asks of its adapter. The controller imports this, so it has no torch."""

import numpy as np
from msgspec import Struct

from offbeat.configs.sections.lora import Projection

HEAD = "lm_head"
# In a folder, each stage's part of these has a file of its own, until the controller joins them.
WEIGHTS_FILE, OPTIMIZER_FILE = "adapter_model.safetensors", "optimizer.safetensors"


class AdapterSpec(Struct, frozen=True):
    """The shape and seed of a client's LoRA adapter."""

    rank: int
    alpha: float
    seed: int
    projections: list[Projection]
    has_head: bool  # the output layer is adapted too


class Datum(Struct, frozen=True, eq=False):
    """One training sequence, as Tinker's API sends it."""

    tokens: np.ndarray  # [positions]
    targets: np.ndarray  # [positions, k]: the tokens to score after each position
    inputs: dict[str, np.ndarray]  # of the loss, each in the shape of `targets`


class LossChoice(Struct, frozen=True):
    """A loss by its name in `SIGNATURES`, with its settings."""

    name: str
    settings: dict[str, float]


class LossSignature(Struct, frozen=True):
    """The per-token inputs and the settings that a loss takes."""

    inputs: tuple[str, ...]
    defaults: dict[str, float | None] = {}  # a setting with None must be given


def _clipped(low: float, high: float) -> dict[str, float | None]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


_SAMPLED = ("logprobs", "advantages")
SIGNATURES = {
    "cross_entropy": LossSignature(("weights",)),
    "importance_sampling": LossSignature(_SAMPLED),
    "ppo": LossSignature(_SAMPLED, _clipped(0.8, 1.2)),
    "cispo": LossSignature(_SAMPLED, _clipped(0, 4)),
    "dro": LossSignature(_SAMPLED, {"beta": None}),
    "gspo": LossSignature((*_SAMPLED, "sequence_ratio_mask"), _clipped(1 - 3e-4, 1 + 4e-4)),
}


class Scored(Struct, frozen=True, eq=False):
    """The result of one pass over some data."""

    logprobs: list[np.ndarray]  # for each datum, of its targets
    loss: float


class AdamStep(Struct, frozen=True):
    """The settings of one AdamW update."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    max_grad_norm: float  # 0 for no clipping
