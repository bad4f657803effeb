"""Which role gets which device. One pure function serves every launcher."""

import math
from dataclasses import dataclass
from urllib.parse import urlsplit

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config

_CORES_PER_CPU_PROCESS = 16  # small matrices gain nothing from more


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    cores: int
    gpu_bytes: int = 0  # of the smallest


@dataclass(frozen=True)
class Ranks:
    """Learner ranks that exist already, as under torchrun."""

    total: int
    on_this_node: int


@dataclass(frozen=True)
class Placement:
    device: str  # "cpu" or "cuda"
    dp: int
    learners: int
    learners_per_node: int  # each takes the GPU of its index on its node
    engine_gpus: list[tuple[str, ...]]  # an entry for each engine to start; empty tuples on a CPU
    shares_gpus: bool
    transport: str
    learner_threads: int
    engine_threads: int


def place(config: Config, machine: Machine, ranks: Ranks | None = None) -> Placement:
    dp = _data_parallel(config, ranks)
    learners = config.parallel.tp * config.parallel.pp * dp
    here = ranks.on_this_node if ranks else learners
    gpus, tp = machine.gpus, config.engine.tp
    if gpus and here > len(gpus):
        raise ConfigError(
            f"The learner needs {here} GPUs on this node, which has {len(gpus)}. "
            "Lower parallel.tp, parallel.pp or parallel.dp."
        )
    if config.engine.urls or config.data.replay:
        count = 0
    else:
        count = config.engine.count or max(1, (len(gpus) - here) // tp)
    if gpus and count * tp > len(gpus):
        raise ConfigError(
            f"engine.count={count} with engine.tp={tp} needs {count * tp} GPUs, and this node has "
            f"{len(gpus)}. Lower either, or use engine.urls."
        )
    # Engines take the GPUs after the learner's, and reach back into those if they must.
    first = max(0, min(here, len(gpus) - count * tp))
    shares_gpus = bool(gpus) and count > 0 and first < here
    return Placement(
        device="cuda" if gpus else "cpu",
        dp=dp,
        learners=learners,
        learners_per_node=here,
        engine_gpus=[gpus[first + index * tp :][:tp] for index in range(count)],
        shares_gpus=shares_gpus,
        transport=_transport(config, shares_gpus, bool(gpus)),
        learner_threads=_threads(machine.cores, here),
        engine_threads=_threads(machine.cores, count * tp),
    )


def check_memory(
    config: Config, machine: Machine, placement: Placement, parameters: int, weight_bytes: int
) -> None:
    """Refuse a layout in which weights, gradients and optimizer state alone can't fit a GPU."""
    state_bytes = 0.0 if weight_bytes == 4 else 4.0  # the float32 master copy
    if config.train.optimizer == "adamw":
        state_bytes = (state_bytes + 8) / placement.dp
    replica = parameters * (weight_bytes + 4 + state_bytes)
    needed = replica / (config.parallel.tp * config.parallel.pp)
    if machine.gpus and needed > machine.gpu_bytes:
        raise ConfigError(
            f"Each learner GPU needs {needed / 1e9:.0f} GB before activations, and has "
            f"{machine.gpu_bytes / 1e9:.0f}. Raise parallel.tp or parallel.pp until their product "
            f"is {math.ceil(replica / machine.gpu_bytes)} or more."
        )


def _threads(cores: int, processes: int) -> int:
    return max(1, min(cores // max(1, processes), _CORES_PER_CPU_PROCESS))


def _data_parallel(config: Config, ranks: Ranks | None) -> int:
    parallel = config.parallel
    replica = parallel.tp * parallel.pp
    if ranks is None:
        return parallel.dp or 1
    if ranks.total % replica or parallel.dp not in (None, ranks.total // replica):
        given = "" if parallel.dp is None else f" parallel.dp={parallel.dp}"
        raise ConfigError(
            f"torchrun started {ranks.total} processes, which parallel.tp={parallel.tp} "
            f"parallel.pp={parallel.pp}{given} can't use. Start {replica * (parallel.dp or 1)}"
            + (
                " or a multiple of that."
                if parallel.dp is None
                else ", or leave parallel.dp unset."
            )
        )
    return ranks.total // replica


def _transport(config: Config, shares_gpus: bool, on_gpus: bool) -> str:
    # A user's server on this machine may be on the learner's GPU, and nothing tells us.
    hosts = {urlsplit(url).hostname for url in config.engine.urls}
    if on_gpus and config.sync.transport == "auto" and hosts & {"127.0.0.1", "localhost"}:
        shares_gpus = True
    if not shares_gpus:
        return "broadcast" if config.sync.transport == "auto" else config.sync.transport
    if config.sync.transport == "broadcast" or config.sync.pause == "in_place":
        raise ConfigError(
            "The learner and an engine share a GPU, where NCCL can't broadcast. "
            "Leave sync.transport and sync.pause at their defaults, or add GPUs."
        )
    return "disk"
