"""The sizes and position embedding that all of a model's layers share."""

import math
from typing import Annotated

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    """RoPE's settings, named as in transformers. The optional ones are Llama 3's and YaRN's."""

    rope_theta: Positive
    rope_type: str
    original_max_position_embeddings: Size
    factor: Positive
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    @property
    def rotary_scale(self) -> float:
        """The factor by which YaRN multiplies the rotated part of both queries and keys."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_mscale(self.mscale) / self.yarn_mscale(self.mscale_all_dim)
        return self.yarn_mscale(1.0)

    def yarn_mscale(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))


class Dimensions(Struct, frozen=True, kw_only=True):
    """The part of an `Architecture` that layer specs read. Most names are config.json's."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    rope: Rope
