"""Launch a Triton kernel over a matrix, with one program for each tile.

Every kernel here is bound by memory, so all share one tiling and none needs a tuning run.
"""

from typing import Any

import triton
import triton.language as tl

_ELEMENTS, _WIDEST, WARPS = 4096, 1024, 8


def column_tiles(columns: int) -> int:
    return triton.cdiv(columns, _WIDEST)


def kernel(function: Any) -> Any:
    """Compile a function whose last arguments are `rows`, `columns`, `HEIGHT` and `WIDTH`.

    `rows` and any `kept` change with each microbatch, which must not make Triton compile again.
    """
    return triton.jit(function, do_not_specialize=["rows", "kept"])


def launch(function: Any, rows: int, columns: int, *arguments: Any) -> None:
    width = min(_WIDEST, triton.next_power_of_2(columns))
    height = _ELEMENTS // width
    if rows:
        grid = (triton.cdiv(rows, height), column_tiles(columns))
        function[grid](*arguments, rows, columns, height, width, num_warps=WARPS)


@triton.jit
def tile(rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """This program's rows [HEIGHT, 1] and columns [1, WIDTH], and which of its cells exist."""
    # Rows times a vocabulary can pass 2**31.
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row, column, (row < rows) & (column < columns)
