"""Run a transformers model on the new tokens of many requests at once, over a slotted KV cache."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AutoModelForCausalLM

_CPU_CACHE_BYTES = 2 << 30
_GPU_CACHE_SHARE = 0.25  # of the free memory, since a learner may share the GPU
_DECODE_BATCH_TOKENS = 1 << 16  # bounds the padded copy of keys and values


@dataclass(frozen=True)
class Run:
    """Tokens to compute: the last `len(tokens)` positions of a context."""

    tokens: list[int]
    slots: list[int]  # of the whole context


class _Step:
    """The attention plan of one forward pass, shared by all layers."""

    def __init__(self, runs: list[Run], cache: Tensor) -> None:
        self.cache = cache  # [layers, 2, slots, kv heads, head size]
        self.written = self._tensor([slot for r in runs for slot in r.slots[-len(r.tokens) :]])
        starts = itertools.accumulate((len(run.tokens) for run in runs), initial=0)
        placed = list(zip(starts, runs, strict=False))
        self.prefills = [
            (slice(start, start + len(run.tokens)), self._tensor(run.slots))
            for start, run in placed
            if len(run.tokens) > 1
        ]
        singles = [(start, run.slots) for start, run in placed if len(run.tokens) == 1]
        self.decodes = list(self._pad(sorted(singles, key=lambda single: -len(single[1]))))

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.cache.device)

    def _pad(self, singles: list[tuple[int, list[int]]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Batches of rows, their padded slots, and the mask of real ones. Longest come first."""
        while singles:
            width = len(singles[0][1])
            count = max(1, _DECODE_BATCH_TOKENS // width)
            batch, singles = singles[:count], singles[count:]
            slots = np.empty((len(batch), width), np.int64)
            for padded, (_, real) in zip(slots, batch, strict=True):
                # Pad with a written slot: others may hold NaN, which no mask hides.
                padded[: len(real)], padded[len(real) :] = real, real[0]
            mask = np.arange(width) < np.array([len(real) for _, real in batch])[:, None]
            rows = [row for row, _ in batch]
            yield self._tensor(rows), self._tensor(slots), self._tensor(mask[:, None, None])


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, step: _Step, **rest: Any
) -> tuple[Tensor, None]:
    """Inputs are [1, heads, tokens, head size]. The output is [1, tokens, heads, head size]."""
    keys, values = step.cache[module.layer_idx]
    keys[step.written], values[step.written] = key[0].transpose(0, 1), value[0].transpose(0, 1)
    grouped = query[0].unflatten(0, (key.shape[1], -1))  # [kv heads, group, tokens, head size]
    out = grouped.new_empty(grouped.permute(2, 0, 1, 3).shape)
    scale = rest["scaling"]
    for span, slots in step.prefills:
        q = grouped[:, :, span]
        k, v = (
            x[slots].transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (keys, values)
        )
        causal = causal_lower_right(0, 0)  # given its sizes, it would allocate their product
        causal.seq_len_q, causal.seq_len_kv = q.shape[2], len(slots)
        out[span] = F.scaled_dot_product_attention(q, k, v, causal, scale=scale).permute(2, 0, 1, 3)
    for rows, slots, real in step.decodes:
        # The query heads of a group act as that many queries of one key head.
        q = grouped[:, :, rows].permute(2, 0, 1, 3)
        k, v = (
            x.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            for x in (keys, values)
        )
        out[rows] = F.scaled_dot_product_attention(q, k, v, real, scale=scale)
    return out.flatten(1, 2)[None], None


AttentionInterface.register("offbeat_slots", _attend)


class CachedModel:
    def __init__(self, folder: Path, dtype: str, device: str, cache_tokens: int | None) -> None:
        self.device, self.dtype = torch.device(device), getattr(torch, dtype)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
        self.module = AutoModelForCausalLM.from_pretrained(
            folder, dtype=self.dtype, attn_implementation="offbeat_slots"
        )
        self.module.to(self.device).eval().requires_grad_(False)
        self.config = self.module.config
        self.parameters: dict[str, Tensor] = dict(self.module.named_parameters())
        layers = self.module.model.layers
        token_shape = (self.config.num_key_value_heads, layers[0].self_attn.head_dim)
        if cache_tokens is None:
            budget = _CPU_CACHE_BYTES
            if self.device.type == "cuda":
                budget = int(torch.cuda.mem_get_info(self.device)[0] * _GPU_CACHE_SHARE)
            token_bytes = len(layers) * 2 * token_shape[0] * token_shape[1] * self.dtype.itemsize
            cache_tokens = min(budget // token_bytes, 1 << 20)
        self.cache_tokens = cache_tokens
        self._cache = torch.empty(
            len(layers), 2, cache_tokens, *token_shape, dtype=self.dtype, device=self.device
        )

    @torch.no_grad()
    def logits(self, runs: list[Run]) -> Tensor:
        """Fill the runs' slots, and give the float32 logits after each run: [runs, vocabulary].

        A run may attend to slots that an earlier run of the same call fills.
        """
        tokens = [token for run in runs for token in run.tokens]
        positions = [p for r in runs for p in range(len(r.slots) - len(r.tokens), len(r.slots))]
        hidden = self.module.model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            use_cache=False,
            step=_Step(runs, self._cache),
        ).last_hidden_state[0]
        ends = [end - 1 for end in itertools.accumulate(len(run.tokens) for run in runs)]
        return self.module.lm_head(hidden[ends]).float()
