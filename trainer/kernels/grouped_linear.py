"""One grouped product for a linear layer of all of a rank's experts.

Each expert keeps a parameter of its own, which is what syncs and checkpoints name. The parameters
lie side by side in memory, so the product reads them as one stack without a copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


def grouped_linear(rows: Tensor, counts: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The first `counts[0]` rows times `weights[0].T`, and so on. `counts` is on the device."""
    return _GroupedLinear.apply(rows, counts, *weights)


def stacked_view(tensors: Sequence[Tensor]) -> Tensor | None:
    """View the tensors as one stack, if each starts in memory where the one before it ends."""
    first, size = tensors[0], tensors[0].numel()
    storage, start = first.untyped_storage(), first.storage_offset()
    for place, tensor in enumerate(tensors):
        offset = tensor.storage_offset()
        if tensor.untyped_storage() is not storage or offset != start + place * size:
            return None
    return first.detach().as_strided((len(tensors), *first.shape), (size, *first.stride()))


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    """Stack the weights. It takes a copy if the distributed optimizer has padded between them."""
    view = stacked_view(weights)
    return torch.stack([*weights]) if view is None else view


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Tensor, *weights: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        ctx.trains, ctx.weights = ctx.needs_input_grad[2], weights
        ctx.save_for_backward(rows if ctx.trains else None, counts, ends)
        if not len(rows):
            return rows.new_empty(0, len(weights[0]))
        return grouped_mm(rows, _stacked(weights).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, counts, ends), weights, grad = ctx.saved_tensors, ctx.weights, grads[0].contiguous()
        if len(grad):
            grad_rows = grouped_mm(grad, _stacked(weights), offs=ends)
        else:
            grad_rows = grad.new_empty(0, weights[0].shape[1])
        if not ctx.trains:
            return grad_rows, None, *(None for _ in weights)
        if len(grad):
            stack = grouped_mm(grad.T, rows, offs=ends)
            # On Blackwell the product leaves the gradient of an expert without tokens unwritten.
            stack.masked_fill_((counts == 0)[:, None, None], 0)
        else:
            stack = grad.new_zeros(len(weights), *weights[0].shape)
        _add_to_main_grads(weights, stack)
        return grad_rows, None, *stack.unbind()


def _add_to_main_grads(weights: Sequence[Any], stack: Tensor) -> None:
    """Accumulate in one kernel. Megatron's hooks, which would each launch one, heed the flag."""
    if not hasattr(weights[0], "main_grad"):
        return
    if (main_grads := stacked_view([weight.main_grad for weight in weights])) is not None:
        main_grads += stack
        for weight in weights:
            weight.grad_added_to_main_grad = True
