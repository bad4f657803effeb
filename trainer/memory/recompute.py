"""Choose what the backward pass recomputes: as little as a GPU's memory needs."""

import bisect
import functools
import math

from offbeat.configs.schema import Config
from offbeat.configs.sections.train import Recompute
from offbeat.trainer.memory.activations import recomputed_layers
from offbeat.trainer.memory.estimate import LearnerMemory
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import active_weights, layer_shapes
from offbeat.trainer.model.splits import chunk_layers


def choose_recompute(memory: LearnerMemory, room: float) -> Recompute:
    """`train.recompute`, or for `auto` the cheapest choice that needs at most `room` bytes.

    If none does, every layer is recomputed.
    """
    config, model = memory.config, memory.model
    if config.train.recompute != "auto":
        return config.train.recompute

    def fits(choice: Recompute) -> bool:
        return memory.needed(choice) <= room

    if fits(False):
        return False
    if not fits(True):
        return True
    most = max(chunk_layers(model, config.parallel))
    layers = bisect.bisect_left(range(most), True, lo=1, key=fits)
    # Sequences are taken to be half as long as the longest, and a token sees half of its own.
    share = mlp_share(model, memory.longest / 4)
    if share < recomputed_share(config, model, layers) and fits("selective"):
        return "selective"
    return layers if layers < most else True


def recomputed_share(config: Config, model: Architecture, recompute: Recompute) -> float:
    """The share of layers that run again whole, in the largest chunk. It sets a pipeline's pace."""
    most = max(chunk_layers(model, config.parallel))
    return recomputed_layers(recompute, most) / most


def mlp_share(model: Architecture, keys: float) -> float:
    """The MLPs' share of the layers' FLOPs, if a token attends to so many `keys`."""
    weights, attention = _weights(model)
    seen = sum(min(keys, window or keys) for window in model.windows)
    width = model.head_dim + (model.latent.value_dim if model.latent else model.head_dim)
    return (weights - attention) / (weights + seen * model.num_attention_heads * width)


@functools.cache
def _weights(model: Architecture) -> tuple[int, int]:
    """All that a token passes through in the layers, and those of attention among them."""
    shapes = (shape for name, shape in layer_shapes(model, 0).items() if "self_attn" in name)
    attention = sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    return active_weights(model), attention * model.num_hidden_layers


def describe_recompute(recompute: Recompute) -> str:
    """For a list of a learner's options. It is empty if nothing is recomputed."""
    if isinstance(recompute, bool):
        return "recompute" * recompute
    if isinstance(recompute, int):
        return f"recompute of {recompute} layer{'s' * (recompute > 1)} a chunk"
    return f"{recompute} recompute"
