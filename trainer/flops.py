"""The two sides of model FLOPs utilisation (MFU): a pack's FLOPs, and a device's peak."""

import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from offbeat.trainer.gpus import GPUS
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import active_weights
from offbeat.trainer.packing import Pack

_MEASURED_SIZE = {"cpu": 512, "cuda": 4096}
_MEASURE_S = 0.1


def training_flops(model: Architecture, pack: Pack, frozen: bool = False) -> int:
    """The FLOPs of the whole model's forward and backward pass. A filler pack has none.

    Each row counts once, however many sequences share it, and nothing that is computed again
    counts. `frozen` weights, as under LoRA, need no gradient, and the adapters are left out.
    """
    if not pack.members:
        return 0
    logits = len(np.unique(pack.scored_rows)) * model.vocab_size * model.hidden_size
    products = len(pack.tokens) * active_weights(model) + logits
    seen = pack.positions + 1  # a token's ancestors, and itself
    pairs = sum(
        model.windows.count(window) * int(seen.clip(max=window or seen.max()).sum())
        for window in set(model.windows)
    )
    return _flops(model, products, pairs, frozen)


def prefix_flops(model: Architecture, frozen: bool = False) -> Callable[[int], int]:
    """A function that gives the layers' FLOPs for the first so many tokens of a sequence."""
    weights, windows = active_weights(model), Counter(model.windows)

    def flops(tokens: int) -> int:
        pairs = 0
        for window, layers in windows.items():
            reach = min(tokens, window or tokens)
            pairs += layers * (reach * (reach + 1) // 2 + (tokens - reach) * reach)
        return _flops(model, tokens * weights, pairs, frozen)

    return flops


def _flops(model: Architecture, products: int, pairs: int, frozen: bool) -> int:
    """The FLOPs for `products` multiplications by a weight, and `pairs` of a query and a key."""
    # A multiplication and an addition, going forward and for each factor's gradient.
    return (4 if frozen else 6) * products + 6 * pairs * model.attention.pair_products(model)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second for one rank: its GPU's published peak, or else a measured product."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device) if dtype == torch.bfloat16 else ""
        published = (gpu.tflops * 1e12 for gpu in GPUS.values() if gpu.label in name)
        return next(published, None) or _fastest_product(device, dtype)
    # On a busy machine one thread gets a core for a short product, and all at once may never.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return threads * _fastest_product(device, dtype)
    finally:
        torch.set_num_threads(threads)


def _fastest_product(device: torch.device, dtype: torch.dtype) -> float:
    size = _MEASURED_SIZE[device.type]
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    times_s: list[float] = []
    while len(times_s) < 2 or sum(times_s[1:]) < _MEASURE_S:  # the first may load a library
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # which waits for a GPU
        times_s.append(time.perf_counter() - start)
    return 2 * size**3 / min(times_s)
