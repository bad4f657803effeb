"""The bytes that microbatches take on a learner's GPU, counted from the tensors that are saved.

The terms describe Megatron's own layers, and tests/launch/test_large_layouts.py compares their sum
with the real learner's live tensors. It does not cover plain attention and plain experts.
"""

import functools
import itertools
import math
from typing import NamedTuple

from offbeat.configs.schema import Config
from offbeat.configs.sections.train import Kernel, Recompute
from offbeat.trainer.kernels.choice import suitable_kernels
from offbeat.trainer.model.architecture import Architecture, Experts, Latent
from offbeat.trainer.model.splits import chunk_layers
from offbeat.trainer.packing import KEYS_PER_ROW, LOGITS_BYTES, MICROBATCH_TOKENS

_FLOAT32 = 4
_SMALL_TENSORS = 1.03  # for those with a few numbers a token: norms' scales, angles and scores


class _Part(NamedTuple):
    """The bytes of attention, an MLP or the output layer, for one microbatch."""

    kept: float  # from its forward pass until its backward pass
    scratch: float  # the most that either pass holds on top of that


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


class _Job(NamedTuple):
    """All that activations depend on. Many of the layouts that the planner tries agree in it."""

    model: Architecture
    tp: int
    cp: int
    ep: int
    pp: int
    sp: bool
    chunks: tuple[int, ...]
    tokens: int  # of a microbatch
    weight_bytes: int
    lora_rank: int
    tuned: frozenset[Kernel]
    load: float


def activations(
    config: Config, model: Architecture, longest: int, weight_bytes: int, load: float = 1
) -> "Activations":
    """`load` is the tokens that a rank's experts get, over an even share."""
    p = config.parallel
    tuned = suitable_kernels(model, config.train, p, "cuda", weight_bytes == 2, with_engine=False)
    if min(filter(None, model.windows), default=longest) < longest:
        tuned -= {"attention"}
    layout = (p.tp, p.cp, p.ep, p.pp, p.sp, tuple(chunk_layers(model, p)))
    tokens = microbatch_tokens(config, longest)
    return _counted(_Job(model, *layout, tokens, weight_bytes, config.lora.rank, tuned, load))


class Activations:
    def __init__(self, job: _Job) -> None:
        self._job, self._model, self._size = job, job.model, job.weight_bytes
        model = job.model
        self._tokens = job.tokens / job.cp
        # Between the products, sequence parallelism splits the tokens too.
        self._own_tokens = self._tokens / (job.tp if job.sp else 1)
        self._hidden = self._own_tokens * model.hidden_size * self._size
        self._all_hidden = self._tokens * model.hidden_size * self._size
        self._attention = self._latent(model.latent) if model.latent else self._grouped_query()
        self._dense = self._mlp(model.intermediate_size)
        self._sparse = self._experts(model.experts) if model.experts else self._dense
        self.by_stage = functools.lru_cache(None, typed=True)(self._by_stage)  # True is not 1

    def _by_stage(self, recompute: Recompute) -> list[float]:
        """At each stage's peak, when it holds as many microbatches as its schedule lets it."""
        layers = _has_experts(self._model, self._job.chunks)
        chunks = {alike: self._chunk(alike, recompute) for alike in set(layers)}
        pp, vpp, stages = self._job.pp, len(layers) // self._job.pp, []
        # Megatron's buffer for gathered tokens, and the gradients that enter and leave a layer.
        passing = self._all_hidden + 3 * self._hidden
        for stage in range(pp):
            in_flight = pp - stage if vpp == 1 else (vpp + 1) * pp - 2 * stage - 1
            kept, scratch = map(max, zip(*(chunks[own] for own in layers[stage::pp]), strict=True))
            if stage == pp - 1:
                scratch = max(scratch, sum(self._output_layer()))
            if stage == 0:  # the embedding's gradient comes when that microbatch's layers are freed
                scratch = max(scratch, self._vocabulary_gradient() + self._all_hidden - kept)
            stages.append(_SMALL_TENSORS * (in_flight * kept + scratch + passing))
        return stages

    def _chunk(self, layers: tuple[bool, ...], recompute: Recompute) -> _Part:
        """Its backward pass starts at the last layer, and frees each layer that it has passed."""
        attention, recomputed = self._attention, recomputed_layers(recompute, len(layers))
        kept = peak = self._hidden  # its output
        for index, has_experts in enumerate(layers):
            mlp = self._sparse if has_experts else self._dense
            peak = max(peak, kept + attention.kept + max(attention.scratch, sum(mlp)))
            if index < recomputed:
                kept += self._hidden
            elif recompute == "selective":  # the MLP's input, before and after its norm
                kept += attention.kept + 2 * self._hidden
            else:
                kept += attention.kept + mlp.kept
        return _Part(kept, peak - kept)

    def _split(self, width: float) -> float:
        """A tensor with this many numbers for each token, which tensor parallelism splits."""
        return self._tokens * width / self._job.tp * self._size

    def _gradient(self, weights: float) -> float:
        """A weight's gradient, before it is added to the float32 buffer. LoRA needs none."""
        return 0 if self._job.lora_rank else weights * self._size

    def _adapter(self, projections: int, rows: float) -> float:
        """An adapter's narrow activations, and its B laid out in blocks."""
        return self._job.lora_rank * projections * (self._tokens + rows) * self._size

    def _core(self, query: float, key: float, value: float, out: float) -> _Part:
        """Takes the bytes of attention's inputs, and of what the projection after it gets."""
        job, heads = self._job, self._model.num_attention_heads
        logsumexp = self._split(heads) / self._size * _FLOAT32
        # Its output is the size of the queries. Padding or an exchange of tokens copies it.
        is_copied = out != query or job.cp > 1 or (job.sp and job.tp > 1)
        kept = 2 * query + key + value + logsumexp + out * is_copied
        # The output's gradient, and the inputs' from both the causal call and a shared level.
        scratch = 3 * query + 2 * (key + value)
        if "attention" not in self._job.tuned:  # it copies each branch's ancestors, and keeps a few
            kept += 5 * query
            scratch += 4 * KEYS_PER_ROW * max(key, value)
        return _Part(2 * self._hidden + kept, scratch)

    def _grouped_query(self) -> _Part:
        model, tp, cp = self._model, self._job.tp, self._job.cp
        heads, groups = model.num_attention_heads, model.num_key_value_heads
        query = self._split(heads * model.head_dim)
        own_groups = max(1, groups // tp)
        # Context-parallel ranks that share a key-value head each get it.
        key = self._split(tp * math.lcm(own_groups, cp) * model.head_dim)
        rows = (heads + 2 * groups) * model.head_dim
        # Keys and values are views of the fused projection, and keep all of it alive. With fewer
        # key-value heads than ranks, Megatron gathers it whole.
        projection = self._split(rows) * (tp if groups < tp else 1) * (model.qk_norm or cp == 1)
        core = self._core(query, key, key * (cp > 1), query)
        before_norm = query * (model.qk_norm and own_groups > 1)  # or else they are a view too
        adapters = self._adapter(3, rows / tp) + self._adapter(1, model.hidden_size)
        scratch = core.scratch + self._gradient(rows * model.hidden_size / tp)
        return _Part(core.kept + projection + before_norm + adapters, scratch)

    def _latent(self, latent: Latent) -> _Part:
        """Values are padded to the keys' size. Low-rank inputs are kept before and after a norm."""
        heads, hidden = self._model.num_attention_heads, self._model.hidden_size
        padded = self._split(heads * max(self._model.head_dim, latent.value_dim))
        core = self._core(padded, padded, padded, self._split(heads * latent.value_dim))
        ranks = 2 * (latent.query_rank or 0) + 2 * latent.kv_rank + latent.rotary_dim
        gradient = self._gradient(heads * latent.value_dim * hidden / self._job.tp)
        return _Part(core.kept + self._own_tokens * ranks * self._size, core.scratch + gradient)

    def _mlp(self, width: int) -> _Part:
        """Its input before and after the norm, the gate and up projections, and their product."""
        hidden, tp = self._model.hidden_size, self._job.tp
        adapters = self._adapter(2, 2 * width / tp) + self._adapter(1, hidden)
        inner = 3 if "swiglu" in self._job.tuned else 5  # Megatron's own keeps both factors too
        kept = 2 * self._hidden + inner * self._split(width) + adapters
        gradients = 2 * self._split(width) + self._all_hidden
        return _Part(kept, gradients + self._gradient(2 * width * hidden / tp))

    def _experts(self, experts: Experts) -> _Part:
        hidden, size = self._model.hidden_size, self._size
        copies = self._own_tokens * experts.per_token * self._job.load  # one for each expert
        # The router takes its input and weight in float32. It keeps three such scores and a flag.
        router = (self._own_tokens * (not self._job.lora_rank) + experts.count) * hidden * _FLOAT32
        router += self._own_tokens * experts.count * (3 * _FLOAT32 + 1)
        rows, inner = copies * hidden * size, copies * experts.width * size
        indices = copies * (5 * 8 + _FLOAT32)  # two sorts, the choices and the router's weights
        # Frozen experts need neither of their products' inputs again.
        routed = 2 * inner if self._job.lora_rank else rows + 3 * inner
        if (
            "experts" not in self._job.tuned
        ):  # Megatron's own keep more steps, one of them in float32
            routed += 4 * inner
        shared = self._mlp(experts.shared_width).kept if experts.shared_width else self._hidden
        weights = 2 * experts.count / self._job.ep * experts.width * hidden
        # On their way, rows exist as sent, as received, and as the experts' output in both orders.
        scratch = max(4 * rows, rows + 2 * inner + self._gradient(weights))
        return _Part(router + indices + routed + shared, scratch)

    def _vocabulary_gradient(self) -> float:
        return self._gradient(self._model.vocab_size * self._model.hidden_size / self._job.tp)

    def _output_layer(self) -> _Part:
        """The last norm's input, the scored rows of its output, and one chunk of logits."""
        copies = 1 if "logprobs" in self._job.tuned else 5  # plain torch adds two in float32
        logits = min(copies * self._split(self._model.vocab_size), LOGITS_BYTES["cuda"])
        # The rows' gradient adds up in float32, from a product and a copy of it for each chunk.
        gradients = self._all_hidden * (_FLOAT32 / self._size + 2) + self._vocabulary_gradient()
        return _Part(self._hidden + self._all_hidden + logits, gradients)


_counted = functools.lru_cache(maxsize=64)(Activations)


@functools.cache
def _has_experts(model: Architecture, chunks: tuple[int, ...]) -> list[tuple[bool, ...]]:
    """For each layer of each chunk."""
    flags = (bool(model.experts_in(layer)) for layer in range(model.num_hidden_layers))
    return [tuple(itertools.islice(flags, count)) for count in chunks]
