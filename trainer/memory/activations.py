"""The bytes that microbatches take on a learner's GPU, counted from the tensors that are saved.

The terms describe Megatron's own layers, and tests/trainer/megatron/test_large_layouts.py compares
their sum with the real learner's live tensors. It does not cover plain attention and plain experts.
"""

import functools
import itertools

from offbeat.configs.schema import Config
from offbeat.configs.sections.train import Recompute
from offbeat.trainer.kernels.choice import suitable_kernels
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.layers.microbatch import FLOAT32_BYTES, Footprint, Microbatch
from offbeat.trainer.model.layers.mlp import Mlp
from offbeat.trainer.model.splits import chunk_layers
from offbeat.trainer.packing import KEYS_PER_ROW, LOGITS_BYTES, MICROBATCH_TOKENS

_SMALL_TENSORS = 1.03  # for those with a few numbers a token: norms' scales, angles and scores


def recomputed_layers(recompute: Recompute, layers: int) -> int:
    """How many of a chunk's layers run again whole in the backward pass."""
    if isinstance(recompute, str):
        return 0
    return layers if recompute is True else min(recompute, layers)


def activations(
    config: Config, model: Architecture, longest: int, element_bytes: int, expert_load: float = 1
) -> "Activations":
    """Count the fullest microbatch's activations, for sequences of up to `longest` tokens."""
    p, train = config.parallel, config.train
    tuned = suitable_kernels(model, train, p, "cuda", element_bytes == 2, with_te=False)
    if model.window_below(longest):
        tuned -= {"attention"}
    # By default the longest shared prefix comes on top, and two samples may be alike to their ends.
    default = MICROBATCH_TOKENS["cuda"] + longest * train.share_prefixes
    tokens = max(train.microbatch_tokens or default, longest) / p.cp
    sizes = (tokens, tokens / (p.tp if p.sp else 1), model.hidden_size, element_bytes)
    batch = Microbatch(*sizes, p.tp, p.cp, p.ep, config.lora.rank, tuned, KEYS_PER_ROW, expert_load)
    return _counted(model, batch, p.pp, tuple(chunk_layers(model, p)))


class Activations:
    """Adds up the layers' saved activations over a pipeline's schedule."""

    def __init__(
        self, model: Architecture, batch: Microbatch, pp: int, chunks: tuple[int, ...]
    ) -> None:
        self._batch, self._pp, self._has_experts = batch, pp, _has_experts(model, chunks)
        self._attention = model.attention.saved_activations(model, batch)
        self._dense = Mlp(model.intermediate_size).saved_activations(model, batch)
        self._sparse = model.experts.saved_activations(model, batch) if model.experts else None
        self._output_layer = _output_layer(model.vocab_size, batch)
        self._vocabulary_gradient = batch.gradient(model.vocab_size * model.hidden_size / batch.tp)
        self.by_stage = functools.lru_cache(None, typed=True)(self._by_stage)  # True is not 1

    def _by_stage(self, recompute: Recompute) -> list[float]:
        """Each stage's peak, when it holds as many microbatches as its schedule lets it."""
        layers, pp, gathered = self._has_experts, self._pp, self._batch.gathered_hidden
        chunks = {alike: self._chunk(alike, recompute) for alike in set(layers)}
        vpp, stages = len(layers) // pp, []
        # Megatron's buffer for gathered tokens, and the gradients that enter and leave a layer.
        passing = gathered + 3 * self._batch.hidden
        for stage in range(pp):
            in_flight = pp - stage if vpp == 1 else (vpp + 1) * pp - 2 * stage - 1
            kept, scratch = map(max, zip(*(chunks[own] for own in layers[stage::pp]), strict=True))
            if stage == pp - 1:
                scratch = max(scratch, self._output_layer + self._vocabulary_gradient)
            if stage == 0:  # the embedding's gradient comes when that microbatch's layers are freed
                scratch = max(scratch, self._vocabulary_gradient + gathered - kept)
            stages.append(_SMALL_TENSORS * (in_flight * kept + scratch + passing))
        return stages

    def _chunk(self, layers: tuple[bool, ...], recompute: Recompute) -> Footprint:
        """One chunk's footprint. Its backward pass starts at the last layer, and frees each."""
        attention, recomputed = self._attention, recomputed_layers(recompute, len(layers))
        kept = peak = hidden = self._batch.hidden  # its output
        for index, has_experts in enumerate(layers):
            mlp = self._sparse if has_experts and self._sparse else self._dense
            peak = max(peak, kept + attention.kept + max(attention.scratch, sum(mlp)))
            if index < recomputed:
                kept += hidden
            elif recompute == "selective":  # the MLP's input, before and after its norm
                kept += attention.kept + 2 * hidden
            else:
                kept += attention.kept + mlp.kept
        return Footprint(kept, peak - kept)


_counted = functools.lru_cache(maxsize=64)(Activations)  # many of the planner's layouts agree


def _output_layer(vocab_size: int, batch: Microbatch) -> float:
    """The last norm's input, the scored rows of its output, their gradient, and some logits."""
    copies = 1 if "logprobs" in batch.tuned else 5  # plain torch adds two in float32
    logits = min(copies * batch.split(vocab_size), LOGITS_BYTES["cuda"])
    # The rows' gradient adds up in float32, from a product and a copy of it for each chunk.
    gradients = batch.gathered_hidden * (FLOAT32_BYTES / batch.element_bytes + 2)
    return batch.hidden + batch.gathered_hidden + logits + gradients


@functools.cache
def _has_experts(model: Architecture, chunks: tuple[int, ...]) -> list[tuple[bool, ...]]:
    """Whether each layer of each chunk has experts."""
    flags = (bool(model.experts_in(layer)) for layer in range(model.num_hidden_layers))
    return [tuple(itertools.islice(flags, count)) for count in chunks]
