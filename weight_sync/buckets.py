"""Split tensors into the buckets of a broadcast, from their shapes alone."""

import math
from collections.abc import Callable

from msgspec import Struct

from offbeat.trainer.model.model_files import BYTES_PER_ELEMENT

Shapes = dict[str, list[int]]  # by Hugging Face name, in order


class Bucket(Struct, frozen=True):
    """Tensors that an engine receives in one request, each by a broadcast of its own."""

    dtype: str
    shapes: Shapes


def plan_buckets(shapes: Shapes, dtype_of: Callable[[str], str], max_bytes: int) -> list[Bucket]:
    """Group tensors into buckets, in order. A tensor above `max_bytes` gets one of its own."""
    buckets: list[Bucket] = []
    room = 0
    for name, shape in shapes.items():
        dtype = dtype_of(name)
        size = math.prod(shape) * BYTES_PER_ELEMENT[dtype]
        if not buckets or size > room or dtype != buckets[-1].dtype:
            buckets.append(Bucket(dtype, {}))
            room = max_bytes
        buckets[-1].shapes[name] = shape
        room -= size
    return buckets
