"""The bytes that microbatches take on a learner's GPU, counted from the tensors that are saved.

tests/test_large_layouts.py holds these formulas against the real learner's live tensors.
"""

from typing import NamedTuple

from offbeat.configs.schema import Config, Recompute
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.splits import chunk_layers
from offbeat.trainer.packing import MICROBATCH_TOKENS

_LOGITS_BYTES = 10 << 28


class _Layer(NamedTuple):
    attention: float
    mlp: float


def microbatch_tokens(config: Config, longest: int) -> int:
    """The most that a microbatch can have, if no sequence is longer than `longest`."""
    train = config.train
    # By default the longest shared prefix comes on top, and two samples may be alike to their ends.
    default = MICROBATCH_TOKENS["cuda"] + longest * train.share_prefixes
    return max(train.microbatch_tokens or default, longest)


def recomputed_layers(recompute: Recompute, layers: int) -> int:
    """How many of a chunk's layers run again whole in the backward pass."""
    if isinstance(recompute, str):
        return 0
    return layers if recompute is True else min(recompute, layers)


class Activations:
    def __init__(
        self, config: Config, model: Architecture, longest: int, weight_bytes: int, load: float = 1
    ) -> None:
        parallel, hidden, experts = config.parallel, model.hidden_size, model.experts
        unit = weight_bytes * microbatch_tokens(config, longest) / (parallel.tp * parallel.cp)
        mlp = 4.0 * model.intermediate_size
        if experts:
            mlp = (
                load * experts.per_token * (3 * hidden + 4 * experts.width)
                + 4 * experts.shared_width
            )
        heads = model.num_attention_heads + 2 * model.num_key_value_heads
        self._input = hidden * unit
        self._layer = _Layer((10 * hidden + 4 * heads * model.head_dim) * unit, mlp * unit)
        self._layers, self._parallel = max(chunk_layers(model, parallel)), parallel

    def of_stage(self, stage: int, recompute: Recompute) -> float:
        whole, layer = recomputed_layers(recompute, self._layers), self._layer
        kept = layer.attention + (self._input if recompute == "selective" else layer.mlp)
        chunk = whole * self._input + (self._layers - whole) * kept
        return (
            chunk * (self._parallel.pp * self._parallel.vpp - stage)
            + 2 * sum(layer) * bool(recompute)
            + _LOGITS_BYTES
        )
