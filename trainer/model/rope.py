"""Rotary position embedding: its frequencies, and the scales that YaRN adds."""

import math

import torch
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture, Rope


def frequencies(model: Architecture) -> Tensor:
    """Scaling stretches slow waves by the factor, keeps fast ones, and blends those between."""
    rope, size = model.rope, model.latent.rotary_dim if model.latent else model.head_dim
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


def rotary_scale(rope: Rope) -> float:
    """Multiplies the rotated part of both queries and keys."""
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return _sharpening(rope, rope.mscale) / _sharpening(rope, rope.mscale_all_dim)
    return _sharpening(rope, 1.0)


def softmax_scale(model: Architecture) -> float:
    """Where the whole head is rotated, this stands for `rotary_scale` too."""
    rope = model.rope
    if not model.latent:
        return rotary_scale(rope) ** 2 / math.sqrt(model.head_dim)
    sharpening = 1.0 if rope.rope_type == "default" else _sharpening(rope, rope.mscale_all_dim)
    return sharpening**2 / math.sqrt(model.head_dim)


def _blended_pairs(rope: Rope, size: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    fast, slow = (
        size
        / 2
        * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    return max(fast, 0), min(slow, size - 1)


def _sharpening(rope: Rope, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1))
