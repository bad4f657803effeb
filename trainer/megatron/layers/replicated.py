"""Small layers that every tensor-parallel rank holds whole.

With sequence parallelism each rank applies them to its own tokens, and Megatron sums the gradients.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


def parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    vars(weight)["sequence_parallel"] = config.sequence_parallel
    return weight


def to_all_ranks(activations: Tensor, config: TransformerConfig) -> Tensor:
    """Give every rank all tokens, for a computation that they split. The gradient is summed."""
    if config.sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(activations)
    return tensor_parallel.copy_to_tensor_model_parallel_region(activations)


def from_all_ranks(partial_sums: Tensor, config: TransformerConfig) -> Tensor:
    if config.sequence_parallel:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial_sums)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(partial_sums)


class Norm(nn.Module):
    """RMS norm. Without Transformer Engine, Megatron's own refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.weight, self._eps = parameter(config, hidden_size), eps

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.rms_norm(hidden, self.weight.shape, self.weight, self._eps)


class Linear(nn.Module):
    """A linear layer with no bias, whole on every rank."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight)
