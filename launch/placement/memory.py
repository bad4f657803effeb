"""The memory that a layout needs on each GPU, and the room that its roles have there."""

import functools
import math
import re
from collections import Counter

from msgspec import Struct

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.configs.sections.train import Recompute
from offbeat.launch.placement.activations import activations
from offbeat.launch.placement.devices import Placement
from offbeat.trainer.model.adapters import adapter_parameter_count, adapter_targets
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import ROUTING_BIAS, layer_shapes, parameter_count
from offbeat.trainer.model.splits import chunk_layers
from offbeat.weight_sync.buckets import BUCKET_MB

_FLOAT32 = 4
OFFLOAD_STAGING_BYTES = (
    3 << 26
)  # a bucket of moments for each stream of trainer/megatron/offload.py
# Allowances for what no count of tensors can show. All three are assumptions.
_OUTSIDE_TENSORS = 0.1  # of a GPU: the CUDA context, and the buffers of NCCL, cuBLAS and DeepEP
_SLACK = 1.15  # on activations: fragmentation, kernels' workspaces, Transformer Engine's layers
_UNEVEN_EXPERTS = 2  # the tokens that a rank's experts get, over an even share
# What SGLang takes of a GPU, for weights and cache.
_SHARE_ALONE = 0.85  # about what it chooses by itself
_SHARE_IN_TURNS = 0.7  # a resting learner keeps its CUDA context and NCCL's buffers
_SHARE_BESIDE_LEARNER = 0.3
SHARE_FLAG = "--mem-fraction-static"
_EMBEDDED_SHARE = 0.25  # of what its weights leave, for its cache
_ON_EVERY_RANK = ("norm.weight", ".gate.weight", "q_a_proj.weight", "kv_a_proj_with_mqa.weight")
# The projections that Megatron fuses, and whether tensor parallelism splits their rows.
_FUSED = {
    ("q_proj", "k_proj", "v_proj"): True,
    ("o_proj",): False,
    ("gate_proj", "up_proj"): True,
    ("down_proj",): False,
}


class State(Struct, frozen=True):
    """In bytes, of one rank."""

    weights: int
    gradients: int
    optimizer: int  # master weights, and the moments unless they are offloaded

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


def check_memory(
    config: Config, model: Architecture, placement: Placement, weight_bytes: int, gpu_bytes: int
) -> None:
    """Refuse a layout that can't fit whatever it trains on. `gpu_bytes` is 0 if unknown."""
    if not gpu_bytes:
        return
    room = learner_room(config, placement.shares_gpus, gpu_bytes)
    if (needed := learner_bytes(config, model, placement.dp, weight_bytes)) > room:
        beside = " beside SGLang. Add GPUs, or set engine.colocate=true" * (room < gpu_bytes)
        raise ConfigError(
            f"A learner GPU needs {needed / 1e9:.0f} GB before activations, and has "
            f"{room / 1e9:.0f}{beside}. {_remedies(config, model)}"
        )
    if not placement.engines:
        return
    if (weights := engine_bytes(config, model, weight_bytes)) > gpu_bytes:
        group = "engine=sglang " if config.engine.kind == "embedded" else ""
        raise ConfigError(
            f"With engine.tp={config.engine.tp} an engine GPU needs {weights / 1e9:.0f} GB for "
            f"weights alone, and has {gpu_bytes / 1e9:.0f}. Use {group}engine.tp="
            f"{config.engine.tp * 2 ** math.ceil(math.log2(weights / gpu_bytes))} or more."
        )
    share = sglang_share(config, placement.shares_gpus)
    if config.engine.kind == "sglang" and placement.shares_gpus and weights > share * gpu_bytes:
        raise ConfigError(
            f"SGLang takes {share:.0%} of a GPU that the learner uses too, which is "
            f"{share * gpu_bytes / 1e9:.0f} GB, and its weights need {weights / 1e9:.0f}. Add "
            f"GPUs, raise engine.tp, or give it more with engine.args={SHARE_FLAG}=SHARE."
        )


def sglang_share(config: Config, shares_gpus: bool) -> float:
    """Of a GPU. The last of the user's flags wins, as it does in SGLang."""
    if given := re.findall(rf"{SHARE_FLAG}[= ](\d*\.?\d+)(?!\S)", " ".join(config.engine.args)):
        return float(given[-1])
    if config.engine.colocate:
        return _SHARE_IN_TURNS
    return _SHARE_BESIDE_LEARNER if shares_gpus else _SHARE_ALONE


def learner_room(config: Config, shares_gpus: bool, gpu_bytes: float) -> float:
    """SGLang starts first and keeps its share, unless the two take turns."""
    if shares_gpus and config.engine.kind == "sglang" and not config.engine.colocate:
        return (1 - sglang_share(config, shares_gpus)) * gpu_bytes
    return gpu_bytes


def engine_bytes(config: Config, model: Architecture, weight_bytes: int) -> float:
    return parameter_count(model) * weight_bytes / config.engine.tp


def cache_bytes(
    config: Config, model: Architecture, weight_bytes: int, gpu_bytes: float, learner: float = 0
) -> float:
    """On an engine's GPU. If it is the learner's too, that needs `learner` bytes of it."""
    weights = engine_bytes(config, model, weight_bytes)
    if config.engine.kind == "embedded":
        return _EMBEDDED_SHARE * (gpu_bytes - learner - weights)
    return sglang_share(config, learner > 0) * gpu_bytes - weights


def cache_bytes_per_token(config: Config, model: Architecture, weight_bytes: int) -> int:
    if model.latent:  # every rank has all of it
        numbers = model.latent.kv_rank + model.latent.rotary_dim
    else:
        numbers = 2 * max(1, model.num_key_value_heads // config.engine.tp) * model.head_dim
    return model.num_hidden_layers * numbers * weight_bytes


def cache_tokens(
    config: Config, model: Architecture, weight_bytes: int, gpu_bytes: float, learner: float = 0
) -> float:
    room = cache_bytes(config, model, weight_bytes, gpu_bytes, learner)
    return room / cache_bytes_per_token(config, model, weight_bytes)


def training_room(
    config: Config, model: Architecture, shares_gpus: bool, weight_bytes: int, gpu_bytes: float
) -> float:
    """The bytes of a GPU that the learner's tensors may fill."""
    room = learner_room(config, shares_gpus, gpu_bytes)
    if shares_gpus and config.engine.kind == "embedded" and not config.engine.colocate:
        room = (1 - _EMBEDDED_SHARE) * (room - engine_bytes(config, model, weight_bytes))
    return room - _OUTSIDE_TENSORS * gpu_bytes


class LearnerMemory:
    """The bytes on the learner's fullest GPU, for sequences of up to `longest` tokens."""

    def __init__(
        self, config: Config, model: Architecture, dp: int, longest: int, weight_bytes: int
    ) -> None:
        self.config, self.model, self.longest = config, model, longest
        states = _states(config, model, dp, weight_bytes)
        self._kept = [_kept(config, state) for state in states]
        # For FP8 products, a weight has one copy by row and one by column.
        self._fp8_copies = [state.weights * bool(config.train.fp8) for state in states]
        self._activations = functools.partial(activations, config, model, longest, weight_bytes)
        self._uneven = self._activations(_UNEVEN_EXPERTS if config.parallel.ep > 1 else 1)
        # Microbatches, the optimizer's step and a sync take turns, so only the largest counts.
        staging = OFFLOAD_STAGING_BYTES * config.train.offload_optimizer
        self._between_steps = max(staging, _sync_bytes(config, model, weight_bytes))

    def peaks(self, recompute: Recompute) -> list[float]:
        """Of each stage's live tensors, if all experts get equal numbers of tokens."""
        stages = zip(self._kept, self._activations().by_stage(recompute), strict=True)
        return [kept + max(passing, self._between_steps) for kept, passing in stages]

    def peak(self, recompute: Recompute) -> float:
        return max(self.peaks(recompute))

    def needed(self, recompute: Recompute) -> float:
        """The peak with allowances for what it leaves out. This must fit in `training_room`."""
        stages = zip(self._kept, self._fp8_copies, self._uneven.by_stage(recompute), strict=True)
        return max(
            kept + copies + max(_SLACK * passing, self._between_steps)
            for kept, copies, passing in stages
        )


def _sync_bytes(config: Config, model: Architecture, weight_bytes: int) -> float:
    """On a stage's first rank: shards that have arrived, their joined copy, and a bucket in flight.

    A tensor that is larger than a bucket goes whole. The vocabulary's shards need no joining.
    """
    if config.lora.rank:
        return 2 * adapter_parameter_count(model, config.lora) * weight_bytes
    bucket = (config.sync.bucket_mb or BUCKET_MB["cuda"]) * 2**20
    row = model.hidden_size * weight_bytes * (config.parallel.tp > 1)  # or nothing is gathered
    joined = max(bucket, 2 * model.intermediate_size * row)
    return max(2 * joined, model.vocab_size * row + joined) + bucket


def learner_bytes(config: Config, model: Architecture, dp: int, weight_bytes: int) -> int:
    """What stays on the fullest GPU between steps."""
    return _kept(config, fullest_state(config, model, dp, weight_bytes))


def fullest_state(config: Config, model: Architecture, dp: int, weight_bytes: int) -> State:
    """Of the policy, on a rank of the stage that has the most."""
    return max(_states(config, model, dp, weight_bytes), key=lambda state: state.total)


def _kept(config: Config, policy: State) -> int:
    """The state of all of a rank's models. A critic counts as a second policy."""
    has_frozen_copy = config.method.has_reference and not config.lora.rank
    return policy.total * (1 + config.method.has_critic) + policy.weights * has_frozen_copy


def _states(config: Config, model: Architecture, dp: int, weight_bytes: int) -> list[State]:
    """The policy's, by pipeline stage."""
    parallel, train, rank = config.parallel, config.train, config.lora.rank
    is_adam = train.optimizer == "adamw"
    moments = 2 * (is_adam and not train.offload_optimizer)
    state_bytes = _FLOAT32 * ((weight_bytes < _FLOAT32) + moments)  # with a master copy
    replicas = parallel.cp * dp if is_adam else 1  # which share out the optimizer's state
    expert_replicas = parallel.tp * replicas // parallel.ep if is_adam else 1
    targets = tuple(adapter_targets(model, config.lora)) if rank else ()
    chunks = tuple(chunk_layers(model, parallel))
    states = []
    for dense, experts, adapters in _held(
        model, chunks, parallel.pp, parallel.tp, parallel.ep, targets
    ):
        weights = (dense + experts + adapters * rank) * weight_bytes
        dense, experts = (adapters * rank, 0) if rank else (dense, experts)  # that train
        optimised = _shard(dense, replicas) + _shard(experts, expert_replicas)
        states.append(State(weights, (dense + experts) * _FLOAT32, optimised * state_bytes))
    return states


def _shard(parameters: int, replicas: int) -> int:
    """Megatron pads a buffer before it splits it."""
    unit = math.lcm(replicas, 128) if replicas > 1 else 1
    return -(-parameters // unit) * unit // replicas


@functools.cache
def _held(
    model: Architecture,
    chunks: tuple[int, ...],
    pp: int,
    tp: int,
    ep: int,
    targets: tuple[str, ...],
) -> list[tuple[int, int, int]]:
    """By stage, a rank's parameters: dense ones, experts, and adapters of rank 1."""
    stages: list[Counter[str]] = [Counter() for _ in range(pp)]
    embedding = math.ceil(model.vocab_size / tp) * model.hidden_size
    stages[0]["dense"] += embedding
    stages[-1]["dense"] += model.hidden_size + embedding * (pp > 1 or not model.tie_word_embeddings)
    owners = (chunk % pp for chunk, layers in enumerate(chunks) for _ in range(layers))
    alike: dict[bool, int] = {}
    for layer, stage in enumerate(owners):
        first = alike.setdefault(bool(model.experts_in(layer)), layer)
        stages[stage].update(_in_layer(model, first, tp, ep, targets))
    return [(held["dense"], held["experts"], held["adapters"]) for held in stages]


@functools.cache
def _in_layer(
    model: Architecture, layer: int, tp: int, ep: int, targets: tuple[str, ...]
) -> Counter[str]:
    shapes, held = layer_shapes(model, layer), Counter[str]()
    for name, shape in shapes.items():
        if ".experts." in name:
            held["experts"] += math.prod(shape)
        elif not name.endswith(ROUTING_BIAS):  # which is no parameter
            held["dense"] += math.prod(shape) // (1 if name.endswith(_ON_EVERY_RANK) else tp)
    held["experts"] //= ep
    matrices = {name.split(".")[-2]: shape for name, shape in shapes.items() if len(shape) == 2}
    for names, splits_rows in _FUSED.items():
        if {*names} & {*targets}:
            rows, columns = (sum(matrices[name][axis] for name in names) for axis in (0, 1))
            held["adapters"] += rows // tp + columns if splits_rows else rows + columns // tp
    return held


def _remedies(config: Config, model: Architecture) -> str:
    remedies = f"Raise parallel.{'ep' if model.experts else 'tp'} or parallel.pp"
    if config.lora.rank:
        return f"{remedies}."
    if config.train.optimizer == "adamw" and not config.train.offload_optimizer:
        return f"{remedies}, or set train.offload_optimizer=true or lora.rank."
    return f"{remedies}, or set lora.rank."
