"""Latent attention. Megatron's own makes its own positions, so it can't follow a prefix tree."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from offbeat.trainer.megatron.layers.replicated import Linear, Norm, to_all_ranks
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.layers.latent import Latent

_NORM_EPS = 1e-6  # in transformers, whatever rms_norm_eps is


def module_spec(make_spec: Callable[..., Any], model: Architecture, with_te: bool) -> Any:
    """Megatron's spec of a transformer layer with this attention."""
    spec = make_spec(multi_latent_attention=True)
    attention = spec.submodules.self_attention
    attention.module, attention.params = LatentAttention, {"model": model}
    return spec


class LatentAttention(nn.Module):
    """Latent attention, with whole down projections and up projections that are split by head."""

    def __init__(
        self, config: TransformerConfig, submodules: Any, model: Architecture, **_: Any
    ) -> None:
        super().__init__()
        latent = model.attention
        assert isinstance(latent, Latent)
        self._config, self._latent, self._rotary_scale = config, latent, model.rope.rotary_scale
        self._plain_dim = model.head_dim - latent.rotary_dim
        hidden, heads = model.hidden_size, model.num_attention_heads
        common = {"config": config, "init_method": config.init_method, "bias": False}
        common |= {"skip_bias_add": False, "is_expert": False}

        def by_head(inputs: int, head_size: int) -> nn.Module:
            return submodules.linear_q_proj(
                inputs, heads * head_size, gather_output=False, **common
            )

        if latent.query_rank:
            self.query_down = Linear(config, hidden, latent.query_rank)
            self.query_norm = Norm(config, latent.query_rank, _NORM_EPS)
            self.query_up = by_head(latent.query_rank, model.head_dim)
        else:
            self.query = by_head(hidden, model.head_dim)
        self.kv_down = Linear(config, hidden, latent.kv_rank + latent.rotary_dim)
        self.kv_norm = Norm(config, latent.kv_rank, _NORM_EPS)
        self.kv_up = by_head(latent.kv_rank, self._plain_dim + latent.value_dim)
        self.core_attention = submodules.core_attention()
        self.linear_proj = submodules.linear_proj(
            heads * latent.value_dim, hidden, input_is_parallel=True, **common
        )

    def forward(
        self, hidden: Tensor, rotary_pos_emb: Tensor, packed_seq_params: Any, **_: Any
    ) -> tuple[Tensor, None]:
        """Attend over hidden states of shape [tokens, 1, hidden size]."""
        latent, plain = self._latent, self._plain_dim
        if latent.query_rank:
            query, _ = self.query_up(self.query_norm(self.query_down(hidden)))
        else:
            query, _ = self.query(hidden)
        query = query.unflatten(-1, (-1, plain + latent.rotary_dim))
        rotated = self._rotate(query[..., plain:], rotary_pos_emb)
        query = torch.cat([query[..., :plain], rotated], -1)

        compressed, position = self.kv_down(hidden).split([latent.kv_rank, latent.rotary_dim], -1)
        expanded, _ = self.kv_up(self.kv_norm(compressed))
        by_head = expanded.unflatten(-1, (query.shape[2], -1))
        key, value = by_head.split([plain, latent.value_dim], -1)
        position = to_all_ranks(position.contiguous(), self._config)[:, :, None]
        position = self._rotate(position, rotary_pos_emb).expand(-1, -1, key.shape[2], -1)
        key = torch.cat([key, position], -1)
        attended = self.core_attention(query, key, value, None, packed_seq_params=packed_seq_params)
        return self.linear_proj(attended)

    def _rotate(self, vectors: Tensor, angles: Tensor) -> Tensor:
        """Apply RoPE. Pairs come out as two halves, in queries and keys alike."""
        half = vectors.shape[-1] // 2
        x, y = (
            vectors.unflatten(-1, (half, 2)).unbind(-1)
            if self._latent.interleaved
            else vectors.chunk(2, -1)
        )
        cos, sin = (
            (wave(angles[..., :half]) * self._rotary_scale).to(vectors.dtype)
            for wave in (torch.cos, torch.sin)
        )
        return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
