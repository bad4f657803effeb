"""Rotary position embedding as one Triton kernel, which also turns the gradient back."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from offbeat.trainer.kernels import tiles
from offbeat.trainer.kernels.tiles import tile


def rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn [tokens, heads, size] by float32 [tokens, size / 2]. Pairs span the two halves."""
    return _Rotate.apply(vectors, cos, sin, 1.0)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        # Queries and keys are slices of one projection, and are read where they lie.
        vectors = vectors if vectors.stride(2) == 1 else vectors.contiguous()
        tokens, heads, size = vectors.shape
        out = vectors.new_empty(vectors.shape)
        layout = (heads, vectors.stride(0), vectors.stride(1))
        tiles.launch(_rotate, tokens * heads, size // 2, vectors, cos, sin, out, sign, *layout)
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grads[0], *ctx.saved_tensors, -ctx.sign), None, None, None


@tiles.kernel
def _rotate(
    vectors: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    out: tl.tensor,
    sign: tl.tensor,
    heads: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, exists = tile(rows, columns, HEIGHT, WIDTH)
    token = row // heads
    firsts = vectors + token * token_stride + row % heads * head_stride + column
    x = tl.load(firsts, exists, 0).to(tl.float32)
    y = tl.load(firsts + columns, exists, 0).to(tl.float32)
    cos = tl.load(cosines + token * columns + column, exists, 0)
    sin = tl.load(sines + token * columns + column, exists, 0) * sign
    turned = out + row * columns * 2 + column
    tl.store(turned, x * cos - y * sin, exists)
    tl.store(turned + columns, y * cos + x * sin, exists)
