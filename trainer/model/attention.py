"""Attention over a pack: each token sees its ancestors in the prefix tree, and itself."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from offbeat.trainer.packing import Pack

_MAX_KEY_COPIES = 2
_MASK_ALIGNMENT = 16  # CUDA's memory-efficient kernel copies a mask whose rows aren't aligned


@dataclass
class TreePlan(PackedSeqParams):
    """Megatron hands this to every attention layer. Its own packed formats stay switched off."""

    query_sizes: list[int] | None = None
    key_sizes: list[int] | None = None
    key_rows: Tensor | None = None  # each block's keys in turn; None if those are its own rows
    masks: list[Any] | None = None

    @classmethod
    def of(cls, pack: Pack, device: torch.device, dtype: torch.dtype) -> "TreePlan":
        blocks = list(pack.blocks())
        masks: list[Any] = []
        for block in blocks:
            if block.visible is None:
                causal = causal_lower_right(0, 0)  # with sizes, it would allocate their product
                causal.seq_len_q, causal.seq_len_kv = block.queries, len(block.keys)
                masks.append(causal)
                continue
            width = len(block.keys) + -len(block.keys) % _MASK_ALIGNMENT
            mask = torch.zeros(block.queries, width, dtype=dtype, device=device)
            hidden = torch.from_numpy(~block.visible).to(device)
            masks.append(mask[:, : len(block.keys)].masked_fill_(hidden, -torch.inf))
        rows = torch.cat([torch.from_numpy(block.keys) for block in blocks])
        return cls(
            query_sizes=[block.queries for block in blocks],
            key_sizes=[len(block.keys) for block in blocks],
            key_rows=rows.to(device) if len(rows) > len(pack.tokens) else None,
            masks=masks,
        )


class TreeAttention(torch.nn.Module):
    """Stands where Megatron's core attention does, whose local version refuses packing."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
    ) -> Tensor:
        """Takes [tokens, 1, heads, head size], and gives [tokens, 1, heads * head size]."""
        plan = options["packed_seq_params"]
        if sum(plan.key_sizes) > _MAX_KEY_COPIES * len(key):
            # Each block has a copy of its ancestors. Make many copies again, rather than keep them.
            return checkpoint(
                _attend, query, key, value, plan, use_reentrant=False, preserve_rng_state=False
            )
        return _attend(query, key, value, plan)


def _attend(query: Tensor, key: Tensor, value: Tensor, plan: Any) -> Tensor:
    if plan.key_rows is not None:  # one gather for all blocks keeps the backward pass linear
        key, value = key.index_select(0, plan.key_rows), value.index_select(0, plan.key_rows)
    # [kv heads, query heads of each, tokens, head size], so that keys need no repeating.
    query = query[:, 0].unflatten(1, (key.shape[2], -1)).permute(1, 2, 0, 3)
    key, value = (x.permute(2, 1, 0, 3).expand(-1, query.shape[1], -1, -1) for x in (key, value))
    blocks = zip(
        query.split(plan.query_sizes, dim=2),
        key.split(plan.key_sizes, dim=2),
        value.split(plan.key_sizes, dim=2),
        plan.masks,
        strict=True,
    )
    outputs = [F.scaled_dot_product_attention(*block).permute(2, 0, 1, 3) for block in blocks]
    return torch.cat(outputs).flatten(1)[:, None]
