"""Which ways a model can be split over ranks. This needs no torch."""

import itertools
from collections.abc import Callable

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.engine import EngineConfig
from offbeat.configs.sections.parallel import ParallelConfig
from offbeat.trainer.model.architecture import Architecture


def check_learner(model: Architecture, parallel: ParallelConfig) -> None:
    heads = model.num_attention_heads
    _check("parallel.tp", parallel.tp, heads, lambda tp: _against_tp(model, tp))
    local = heads // parallel.tp
    held = f"{local} attention heads" + (" on each rank of parallel.tp" if local < heads else "")
    _check("parallel.cp", parallel.cp, local, lambda cp: held if local % cp else None)
    _check_experts(model, "parallel.ep", parallel.ep)
    if model.experts and parallel.tp > 1 and not parallel.sp:
        raise ConfigError("parallel.sp=false can't be used with experts and parallel.tp above 1.")
    chunk_layers(model, parallel)


def check_engine(model: Architecture, engine: EngineConfig) -> None:
    """Refuse a split that SGLang can't make. Unlike the learner, it also splits each expert."""

    def obstacle(tp: int) -> str | None:
        if model.experts and model.experts.width % max(1, tp // engine.ep):
            return f"expert width of {model.experts.width}"
        return _against_tp(model, tp)

    _check_experts(model, "engine.ep", engine.ep)
    _check("engine.tp", engine.tp, model.num_attention_heads, obstacle)


def chunk_layers(model: Architecture, parallel: ParallelConfig) -> list[int]:
    """The layers of each model chunk, in model order. Chunk c is on stage c modulo `pp`."""
    layers, chunks = model.num_hidden_layers, parallel.pp * parallel.vpp
    asked = f"parallel.pp={parallel.pp}" + f" with parallel.vpp={parallel.vpp}" * (parallel.vpp > 1)
    if given := parallel.stage_layers:
        if len(given) != chunks or sum(given) != layers:
            raise ConfigError(
                f"parallel.stage_layers={given} must hold {chunks} numbers for {asked}, "
                f"whose sum is the model's {layers} layers."
            )
        return given
    if chunks > layers:
        raise ConfigError(f"{asked} needs {chunks} layers, and the model has {layers}. Lower it.")
    # The output layer and the embedding are work too, so their chunks get a spare layer last.
    spared = [*range(1, chunks - 1), 0][: layers % chunks]
    return [layers // chunks + (chunk in spared) for chunk in range(chunks)]


def stage_chunks(model: Architecture, parallel: ParallelConfig, stage: int) -> list[range]:
    """The layers of each chunk that one pipeline stage holds."""
    edges = itertools.accumulate(chunk_layers(model, parallel), initial=0)
    return [*itertools.starmap(range, itertools.pairwise(edges))][stage :: parallel.pp]


def record_layers(model: Architecture, parallel: ParallelConfig, stage: int) -> list[list[int]]:
    """The expert layers whose routing records each of a stage's tp x cp ranks fetches.

    The ranks are in Megatron's order, cp_rank x tp + tp_rank. They take the layers in turn.
    """
    chunks = stage_chunks(model, parallel, stage)
    layers = [layer for chunk in chunks for layer in chunk if model.experts_in(layer)]
    ranks = parallel.tp * parallel.cp
    return [layers[rank::ranks] for rank in range(ranks)]


def _against_tp(model: Architecture, tp: int) -> str | None:
    heads, groups = model.num_attention_heads, model.num_key_value_heads
    if heads % tp:
        return f"{heads} attention heads"
    if (groups % tp and tp % groups) or (heads + 2 * groups) * model.head_dim % tp:
        return f"{groups} key-value heads"
    has_dense = not model.experts or model.experts.has_dense_layers(model)
    widths = [model.intermediate_size * has_dense, model.experts and model.experts.shared_width]
    return next((f"MLP width of {width}" for width in widths if width and width % tp), None)


def _check_experts(model: Architecture, key: str, size: int) -> None:
    if model.experts:
        count = model.experts.count
        _check(key, size, count, lambda ep: f"{count} experts" if count % ep else None)
    elif size > 1:
        raise ConfigError(f"{key}={size} splits experts, and the model has none. Leave it at 1.")


def _check(key: str, size: int, most: int, obstacle: Callable[[int], str | None]) -> None:
    if reason := obstacle(size):
        *others, last = (str(n) for n in range(1, most + 1) if not obstacle(n))
        fits = f"{', '.join(others)} or {last}" if others else last
        raise ConfigError(f"{key}={size} does not divide the model's {reason}. Use {fits}.")
