"""The bytes of a learner rank's weights, gradients and optimizer state."""

import functools
import math
from collections import Counter

from msgspec import Struct

from offbeat.configs.schema import Config
from offbeat.trainer.model.adapters import adapter_targets
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import ROUTING_BIAS, layer_shapes
from offbeat.trainer.model.splits import chunk_layers

_FLOAT32 = 4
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


def learner_bytes(config: Config, model: Architecture, dp: int, weight_bytes: int) -> int:
    """What stays on the fullest GPU between steps."""
    return resident_bytes(config, fullest_state(config, model, dp, weight_bytes))


def fullest_state(config: Config, model: Architecture, dp: int, weight_bytes: int) -> State:
    """Of the policy, on a rank of the stage that has the most."""
    return max(stage_states(config, model, dp, weight_bytes), key=lambda state: state.total)


def resident_bytes(config: Config, policy: State) -> int:
    """The state of all of a rank's models. A critic counts as a second policy."""
    has_frozen_copy = config.method.has_reference and not config.lora.rank
    return policy.total * (1 + config.method.has_critic) + policy.weights * has_frozen_copy


def stage_states(config: Config, model: Architecture, dp: int, weight_bytes: int) -> list[State]:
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
