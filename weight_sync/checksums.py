"""The SHA-256 that each rank of an SGLang server must report for the tensors that we sent.

SGLang answers "success" to a tensor that it doesn't know, so only a checksum proves a sync. It
hashes parameters as it holds them: fused, split over its own tensor-parallel ranks, and padded.
"""

import hashlib
import zlib
from typing import Any

import torch
from torch import Tensor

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

    def __init__(self, engine_tp: int, kv_heads: int, turn: int = 0, every: int = 1) -> None:
        self._tp, self._kv_heads, self._turn, self._every = engine_tp, kv_heads, turn, every
        self._hashes: dict[str, list[Any]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """The parts of a fused parameter must come in order: q, k, v, or gate, up."""
        module = name.split(".")[-2]
        fused = name.replace(module, _FUSED_INTO.get(module, module))
        if (zlib.crc32(fused.encode()) + self._turn) % self._every:
            return
        hashes = self._hashes.setdefault(fused, [hashlib.sha256() for _ in range(self._tp)])
        for digest, shard in zip(hashes, self._shards(module, tensor.cpu()), strict=True):
            digest.update(shard.contiguous().view(torch.uint8).numpy())

    def digests(self) -> Digests:
        return {name: [h.hexdigest() for h in hashes] for name, hashes in self._hashes.items()}

    def _shards(self, module: str, tensor: Tensor) -> list[Tensor]:
        tp = self._tp
        if module in ("k_proj", "v_proj") and tp > self._kv_heads:
            heads = tensor.chunk(self._kv_heads)
            return [heads[rank * self._kv_heads // tp] for rank in range(tp)]
        if module in _FUSED_INTO:
            return list(tensor.chunk(tp))
        if module in ("o_proj", "down_proj"):
            return list(tensor.chunk(tp, dim=1))
        if module in ("embed_tokens", "lm_head"):
            return list(_pad_vocabulary(tensor, tp).chunk(tp))
        return [tensor] * tp


def _pad_vocabulary(tensor: Tensor, tp: int) -> Tensor:
    padding = -len(tensor) % _VOCAB_MULTIPLE
    if (len(tensor) + padding) % tp:
        padding = -len(tensor) % (_VOCAB_MULTIPLE * tp)
    return torch.nn.functional.pad(tensor, (0, 0, 0, padding)) if padding else tensor
