"""Sort tokens by expert and add their outputs up again, with no atomics and no host sync."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from offbeat.trainer.kernels import tiles
from offbeat.trainer.kernels.tiles import tile


@dataclass(frozen=True)
class Permutation:
    """Makes a copy of each token for each of its experts, sorted by expert."""

    order: Tensor  # [copies]: where each sorted copy was in the flattened [tokens, experts of each]
    places: Tensor  # [tokens, experts of each]: where each copy went

    @classmethod
    def by_expert(cls, experts: Tensor, kept: int | None = None) -> "Permutation":
        """Sort by `experts`, which is [tokens, k]. With `kept`, only so many copies are made."""
        order = experts.flatten().argsort(stable=True)
        ranks = torch.arange(len(order), device=order.device)
        places = torch.empty_like(order).scatter_(0, order, ranks)
        return cls(order[:kept], places.view(experts.shape))

    def permute(self, tokens: Tensor) -> Tensor:
        """Copy [tokens, size] to the sorted [copies, size]."""
        return _Move.apply(tokens, self, True)

    def unpermute(self, copies: Tensor) -> Tensor:
        """Add up each token's rows of [copies, size], in float32."""
        return _Move.apply(copies, self, False)


class _Move(torch.autograd.Function):
    """Permutes or unpermutes. Each direction is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation, is_outward: bool) -> Tensor:
        ctx.permutation, ctx.is_outward = permutation, is_outward
        (tokens, each), size = permutation.places.shape, rows.shape[1]
        if is_outward:
            return rows.index_select(0, permutation.order // each)
        out = rows.new_empty(tokens, size)
        inputs = (rows.contiguous(), permutation.places)
        tiles.launch(_add_copies, tokens, size, *inputs, out, len(rows), each)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grads[0], ctx.permutation, not ctx.is_outward), None, None


@tiles.kernel
def _add_copies(
    copies: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    EACH: tl.constexpr,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, exists = tile(rows, columns, HEIGHT, WIDTH)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for copy in tl.static_range(EACH):
        place = tl.load(places + row * EACH + copy, row < rows, 0)
        values = tl.load(copies + place * columns + column, exists & (place < kept), 0)
        total += values.to(tl.float32)
    tl.store(out + row * columns + column, total, exists)
