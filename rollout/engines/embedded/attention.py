"""Attention for the new tokens of many requests at once, over a KV cache with a slot per token."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

IMPLEMENTATION = "offbeat_slots"
_DECODE_BATCH_TOKENS = 1 << 16  # bounds the padded copy of keys and values
_TILE = 1024  # queries in one call, which bounds a mask to this many rows


@dataclass(frozen=True)
class TokenRun:
    """One request's tokens in a forward pass: the last `len(tokens)` positions of its context."""

    tokens: list[int]
    slots: list[int]  # of the whole context
    adapter: str = ""


class StepPlan:
    """The attention plan of one forward pass, shared by all layers."""

    def __init__(self, runs: list[TokenRun], keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values  # [layers, slots, kv heads, head size]
        self.written = self._tensor([slot for r in runs for slot in r.slots[-len(r.tokens) :]])
        starts = itertools.accumulate((len(run.tokens) for run in runs), initial=0)
        placed = list(zip(starts, runs, strict=False))
        self.prefills = [
            (slice(start, start + len(run.tokens)), self._tensor(run.slots))
            for start, run in placed
            if len(run.tokens) > 1
        ]
        singles = [(start, run.slots) for start, run in placed if len(run.tokens) == 1]
        self._singles = sorted(singles, key=lambda single: -len(single[1]))
        self._decodes: dict[int | None, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def decodes(self, window: int | None) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Batches of rows, the padded keys that they see, and a mask that hides the padding.

        Keys are [rows, kv heads, tokens], and index a layer's slots and heads as one dimension.
        """
        if window not in self._decodes:
            seen = [(row, slots[-window:] if window else slots) for row, slots in self._singles]
            self._decodes[window] = list(self._pad(seen))
        return self._decodes[window]

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.keys.device)

    def _pad(self, singles: list[tuple[int, list[int]]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Pads single-token requests, which come longest first, into batches of bounded size."""
        while singles:
            width = len(singles[0][1])
            count = max(1, _DECODE_BATCH_TOKENS // width)
            batch, singles = singles[:count], singles[count:]
            slots = np.empty((len(batch), width), np.int64)
            for padded, (_, real) in zip(slots, batch, strict=True):
                # Pad with a written slot: others may hold NaN, which no mask hides.
                padded[: len(real)], padded[len(real) :] = real, real[0]
            is_real = np.arange(width) < np.array([len(real) for _, real in batch])[:, None]
            mask = self._tensor(np.where(is_real, 0, -np.inf)[:, None, None]).to(self.keys.dtype)
            rows, heads = [row for row, _ in batch], self.keys.shape[2]
            seen = slots[:, None] * heads + np.arange(heads)[:, None]
            yield self._tensor(rows), self._tensor(seen), mask


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, *, step: StepPlan, **rest: Any
) -> tuple[Tensor, None]:
    """Attends from [1, heads, tokens, head size] inputs, into [1, tokens, heads, head size]."""
    keys, values = step.keys[module.layer_idx], step.values[module.layer_idx]
    keys[step.written], values[step.written] = key[0].transpose(0, 1), value[0].transpose(0, 1)
    grouped = query[0].unflatten(0, (key.shape[1], -1))  # [kv heads, group, tokens, head size]
    out = grouped.new_empty(query.shape[2], *grouped.shape[:2], value.shape[-1])
    scale, window = rest["scaling"], rest.get("sliding_window")
    for span, slots in step.prefills:
        q = grouped[:, :, span]
        shape = (-1, q.shape[1], -1, -1)
        k, v = (x[slots].transpose(0, 1)[:, None].expand(shape) for x in (keys, values))
        if (narrower := k.shape[-1] - v.shape[-1]) > 0:  # flash kernels need one head size
            v = F.pad(v, (0, narrower))
        attended = torch.cat([*_causal_tiles(q, k, v, window, scale)], 2)
        out[span] = attended[..., : out.shape[-1]].permute(2, 0, 1, 3)
    for rows, seen, padding in step.decodes(window):
        # The query heads of a group act as that many queries of one key head.
        q = grouped[:, :, rows].permute(2, 0, 1, 3)
        k, v = (
            x.flatten(0, 1).index_select(0, seen.flatten()).unflatten(0, seen.shape)
            for x in (keys, values)
        )
        if q.dtype == torch.float32:  # for so few queries, twice as fast as a CPU's fused kernel
            out[rows] = padding.add(q @ k.mT, alpha=scale).softmax(-1) @ v
        else:  # which keeps its scores in float32
            out[rows] = F.scaled_dot_product_attention(q, k, v, padding, scale=scale)
    return out.flatten(1, 2)[None], None


def _causal_tiles(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float
) -> Iterator[Tensor]:
    """Attends in tiles of queries, which are the keys' last positions. Tokens are dimension 2."""
    end = k.shape[2] - q.shape[2]
    for tile in q.split(_TILE, 2):
        start, end = end, end + tile.shape[2]
        mask: Tensor
        if window and end > window:
            first = max(0, start + 1 - window)
            mask = torch.ones(end - start, end - first, dtype=torch.bool, device=q.device)
            mask = mask.tril_(start - first).triu_(start - first + 1 - window)
        else:
            first, causal = 0, causal_lower_right(0, 0)  # given sizes, it allocates their product
            causal.seq_len_q, causal.seq_len_kv = end - start, end
            mask = causal
        seen = slice(first, end)
        yield F.scaled_dot_product_attention(tile, k[:, :, seen], v[:, :, seen], mask, scale=scale)


AttentionInterface.register(IMPLEMENTATION, _attend)
