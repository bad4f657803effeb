"""Read parts of a Hugging Face checkpoint's tensors, as plain floats."""

import functools
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import SCALE_SUFFIX, locate_tensors


class SourceWeights:
    """The starting model's tensors. FP8 ones are dequantised as they are read."""

    def __init__(self, folder: Path, model: Architecture) -> None:
        self._paths, self._block = locate_tensors(folder, model), model.fp8_block
        self._open = functools.lru_cache(4)(lambda path: safe_open(path, "pt"))

    def part(self, name: str) -> Any:
        """A lazy tensor, of which nothing is read until it is sliced."""
        stored = self._open(self._paths[name]).get_slice(name)
        if self._block and name + SCALE_SUFFIX in self._paths:
            return _Dequantised(stored, self.part(name + SCALE_SUFFIX)[:], self._block)
        return stored


class _Dequantised:
    def __init__(self, stored: Any, scales: Tensor, block: tuple[int, int]) -> None:
        self._stored, self._scales, self._block = stored, scales.float(), block
        self.get_shape = stored.get_shape

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Tensor:
        spans = index if isinstance(index, tuple) else (index, slice(None))
        rows, columns = (
            torch.arange(length)[span] // block
            for length, span, block in zip(self.get_shape(), spans, self._block, strict=True)
        )
        return self._stored[spans].float().mul_(self._scales[rows][:, columns])
