"""The SHA-256 that each rank of an SGLang server must report for the tensors that we sent.

SGLang answers "success" to a tensor that it doesn't know, so only a checksum proves a sync. It
hashes parameters as it holds them: fused, split over its own tensor-parallel ranks, and padded.
"""

import hashlib
import zlib
from typing import Any

import torch
from torch import Tensor

from offbeat.weight_sync.engine_layout import EngineLayout

_FUSED_INTO = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
_VOCAB_MULTIPLE = 64

Digests = dict[str, list[str]]  # by the engine's parameter name, one for each of its ranks


class Checksums:
    """Hashes the parameters whose turn it is: one in `every`, so all within that many turns."""

    def __init__(self, layout: EngineLayout, kv_heads: int, turn: int = 0, every: int = 1) -> None:
        self._layout, self._kv_heads, self._turn, self._every = layout, kv_heads, turn, every
        self._hashes: dict[str, list[Any]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """The parts of a fused parameter must come in order: q, k, v, or gate, up."""
        module = name.split(".")[-2]
        fused = name.replace(module, _FUSED_INTO.get(module, module))
        if (zlib.crc32(fused.encode()) + self._turn) % self._every:
            return
        hashes = self._hashes.setdefault(fused, [hashlib.sha256() for _ in range(self._layout.tp)])
        for digest, shard in zip(hashes, self._shards(module, tensor.cpu()), strict=True):
            digest.update(shard.contiguous().view(torch.uint8).numpy())

    def digests(self) -> Digests:
        return {name: [h.hexdigest() for h in hashes] for name, hashes in self._hashes.items()}

    def _shards(self, module: str, tensor: Tensor) -> list[Tensor]:
        tp = self._layout.tp
        if module in ("gate_proj", "up_proj", "down_proj"):
            tensor = _padded(tensor, int(module == "down_proj"), self._layout.mlp_multiple)
        if module in ("k_proj", "v_proj") and tp > self._kv_heads:
            heads = tensor.chunk(self._kv_heads)
            return [heads[rank * self._kv_heads // tp] for rank in range(tp)]
        if module in _FUSED_INTO:
            return list(tensor.chunk(tp))
        if module in ("o_proj", "down_proj"):
            return list(tensor.chunk(tp, dim=1))
        if module in ("embed_tokens", "lm_head"):
            rows = _padded(tensor, 0, _VOCAB_MULTIPLE)
            return list(_padded(rows, 0, _VOCAB_MULTIPLE * tp if len(rows) % tp else 1).chunk(tp))
        return [tensor] * tp


def _padded(matrix: Tensor, dim: int, multiple: int) -> Tensor:
    extra = -matrix.shape[dim] % multiple
    return (
        torch.nn.functional.pad(matrix, (0, extra * dim, 0, extra * (1 - dim))) if extra else matrix
    )
