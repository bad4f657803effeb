"""SwiGLU as one Triton kernel each way. The backward pass keeps only its input."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from offbeat.trainer.kernels import tiles
from offbeat.trainer.kernels.tiles import tile


def swiglu(projected: Tensor, weights: Tensor | None = None) -> Tensor:
    """silu(gate) * up, where the last dimension holds the gate and then the up projection.

    `weights` are float32, and scale a row each, as a router's scale an expert's output.
    """
    out = _SwiGLU.apply(projected.flatten(0, -2).contiguous(), weights)
    return out.unflatten(0, projected.shape[:-1])


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, weights: Tensor | None) -> Tensor:
        rows, columns = len(projected), projected.shape[1] // 2
        out = projected.new_empty(rows, columns)
        tiles.launch(_forward, rows, columns, projected, weights, out)
        ctx.save_for_backward(projected, weights)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None]:
        (projected, weights), (rows, columns) = ctx.saved_tensors, grads[0].shape
        grad = torch.empty_like(projected)
        by_tile = None if weights is None else weights.new_empty(rows, tiles.column_tiles(columns))
        grad_out = grads[0].contiguous()
        tiles.launch(_backward, rows, columns, projected, weights, grad_out, grad, by_tile)
        return grad, None if by_tile is None else by_tile.sum(1)


@tiles.kernel
def _forward(
    projected: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, exists = tile(rows, columns, HEIGHT, WIDTH)
    gates = row * columns * 2 + column
    gate = tl.load(projected + gates, exists, 0).to(tl.float32)
    up = tl.load(projected + gates + columns, exists, 0).to(tl.float32)
    result = gate * tl.sigmoid(gate) * up
    if weights is not None:
        result *= tl.load(weights + row, row < rows, 0)
    tl.store(out + row * columns + column, result, exists)


@tiles.kernel
def _backward(
    projected: tl.tensor,
    weights: tl.tensor,
    grad_out: tl.tensor,
    grad_projected: tl.tensor,
    grad_weights: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, exists = tile(rows, columns, HEIGHT, WIDTH)
    gates = row * columns * 2 + column
    gate = tl.load(projected + gates, exists, 0).to(tl.float32)
    up = tl.load(projected + gates + columns, exists, 0).to(tl.float32)
    grad = tl.load(grad_out + row * columns + column, exists, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    if weights is not None:
        place = row * tl.num_programs(1) + tl.program_id(1)
        tl.store(grad_weights + place, tl.sum(grad * silu * up, 1, keep_dims=True), row < rows)
        grad *= tl.load(weights + row, row < rows, 0)
    tl.store(grad_projected + gates, grad * up * (sigmoid + silu * (1 - sigmoid)), exists)
    tl.store(grad_projected + gates + columns, grad * silu, exists)
