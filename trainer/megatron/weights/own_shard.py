"""Locate one rank's elements in the Hugging Face tensors, so that a delta sync needs no gather."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat.trainer.megatron.weights.mapping import Binding
from offbeat.trainer.model.architecture import Architecture


@dataclass(frozen=True)
class OwnShard:
    """One rank's live shard of a parameter."""

    tensor: Tensor
    binding: Binding
    shapes: dict[str, list[int]]  # of the Hugging Face tensors that the parameter is made of
    model: Architecture
    place: tuple[int, int]  # which of how many parts it is

    def locate(
        self, positions: Tensor, values: Tensor
    ) -> Iterator[tuple[str, list[int], Tensor, Tensor]]:
        """Sort elements of the flat shard into those tensors: name, shape, positions and values."""
        layout, width = self.binding.layout, self.tensor[0].numel()
        dim = layout.dim or 0
        # Number the rows or columns from 1, and see which the layout gives us. Padding gets 0.
        lengths = [shape[dim] for shape in self.shapes.values()]
        numbers = [n.unsqueeze(1 - dim) for n in torch.arange(1, sum(lengths) + 1).split(lengths)]
        ours = layout.shard(numbers, self.model, *self.place).flatten() - 1
        rows, columns = positions // width, positions % width
        positions = rows * lengths[0] + ours[columns] if dim else ours[rows] * width + columns
        for name, shape in self.shapes.items():
            inside = (positions >= 0) & (positions < math.prod(shape))
            yield name, shape, positions[inside], values[inside]
            positions = positions - math.prod(shape)
