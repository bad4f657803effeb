"""Split a stream of tensors into buckets, the same way from their shapes as from their data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
Shapes = dict[str, list[int]]  # a bucket's tensors by Hugging Face name, in order


def in_buckets(
    items: Iterable[tuple[str, T]], shape_of: Callable[[T], Sequence[int]], max_elements: int
) -> Iterator[dict[str, T]]:
    """A tensor above the limit gets a bucket of its own."""
    bucket: dict[str, T] = {}
    elements = 0
    for name, item in items:
        size = math.prod(shape_of(item))
        if bucket and elements + size > max_elements:
            yield bucket
            bucket, elements = {}, 0
        bucket[name] = item
        elements += size
    if bucket:
        yield bucket
