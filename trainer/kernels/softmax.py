"""Triton kernels for log-probs, entropy and their gradient. Each passes over the logits once."""

import torch
import triton.language as tl
from torch import Tensor

from offbeat.trainer.kernels import tiles
from offbeat.trainer.kernels.tiles import tile
from offbeat.trainer.softmax import LEFT_OUT, GradientTerms, Softmax

_LEFT_OUT = tl.constexpr(LEFT_OUT)


class TritonSoftmax(Softmax):
    """`Softmax` in Triton, which makes no float32 copy of the logits."""

    bytes_per_logit = 2

    def sums(self, logits: Tensor, scale: float, floors: Tensor | None) -> Tensor:
        rows, columns = logits.shape
        sums = logits.new_empty(rows, tiles.column_tiles(columns), 4, dtype=torch.float32)
        tiles.launch(_sums, rows, columns, logits, scale, floors, sums)
        return sums

    def gradient(
        self, logits: Tensor, scale: float, floors: Tensor | None, terms: GradientTerms
    ) -> Tensor:
        by_row = (floors, terms.peaks, terms.constants, terms.slopes)
        tiles.launch(_gradient, len(logits), logits.shape[1], logits, scale, *by_row)
        return logits


@tiles.kernel
def _sums(
    logits: tl.tensor,
    scale: tl.tensor,
    floors: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, exists = tile(rows, columns, HEIGHT, WIDTH)
    x = tl.load(logits + row * columns + column, exists, 0).to(tl.float32)
    if floors is not None:
        exists &= ~(x < tl.load(floors + row, row < rows, 0))
    x = tl.where(exists, x * scale, _LEFT_OUT)
    peak = tl.max(x, 1, keep_dims=True)
    x -= peak
    mass = tl.exp(x)
    out = sums + (row * tl.num_programs(1) + tl.program_id(1)) * 4
    tl.store(out, peak, row < rows)
    tl.store(out + 1, tl.sum(mass, 1, keep_dims=True), row < rows)
    tl.store(out + 2, tl.sum(mass * x, 1, keep_dims=True), row < rows)
    tl.store(out + 3, tl.sum(mass * mass, 1, keep_dims=True), row < rows)


@tiles.kernel
def _gradient(
    logits: tl.tensor,
    scale: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    constants: tl.tensor,
    slopes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, exists = tile(rows, columns, HEIGHT, WIDTH)
    cells = logits + row * columns + column
    x, is_kept = tl.load(cells, exists, 0).to(tl.float32), exists
    if floors is not None:
        is_kept &= ~(x < tl.load(floors + row, row < rows, 0))
    x = tl.where(is_kept, x * scale - tl.load(peaks + row, row < rows, 0), _LEFT_OUT)
    mass = tl.exp(x)
    grad = mass * tl.load(constants + row, row < rows, 0)
    if slopes is not None:
        grad += mass * x * tl.load(slopes + row, row < rows, 0)
    tl.store(cells, grad, exists)
