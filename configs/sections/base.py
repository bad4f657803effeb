"""What the schema is written in: a section of keys, and the types of values with their limits."""

from typing import Annotated

from msgspec import Meta, Struct

_FINITE = 1e30

Count = Annotated[int, Meta(ge=1, le=2**31)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[float, Meta(gt=0, le=_FINITE)]
NonNegative = Annotated[float, Meta(ge=0, le=_FINITE)]
Number = Annotated[float, Meta(ge=-_FINITE, le=_FINITE)]
Unit = Annotated[float, Meta(ge=0, le=1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Portion = Annotated[float, Meta(gt=0, le=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Samples = Annotated[int, Meta(ge=1, le=4096)]
Text = Annotated[str, Meta(min_length=1)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass
