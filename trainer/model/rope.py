"""The frequencies of rotary position embedding (RoPE), with Llama 3's or YaRN's scaling."""

import math

import torch
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.layers.dimensions import Rope


def frequencies(model: Architecture) -> Tensor:
    """Each pair's frequency. Scaling stretches slow waves, keeps fast ones and blends between."""
    rope, size = model.rope, model.attention.rotary_size(model)
    pairs = torch.arange(size // 2, dtype=torch.float32, device="cpu")
    plain = 1.0 / rope.rope_theta ** (2 * pairs / size)
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.rope_type == "yarn":
        first, last = _blended_pairs(rope, size)
        kept = 1 - (pairs - first) / ((last - first) or 1e-3)
    else:
        return plain
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1))


def _blended_pairs(rope: Rope, size: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    context = rope.original_max_position_embeddings
    fast, slow = (
        size / 2 * math.log(context / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    return max(fast, 0), min(slow, size - 1)
