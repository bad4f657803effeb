"""Marks on config keys. A mark wraps the key's whole type, as in `steps: MayChange[Count]`."""

from typing import Annotated, TypeVar

_Value = TypeVar("_Value")

# For a key that says how a run is carried out or for how long, and not what the run learns from.
MayChange = Annotated[_Value, "may change on resume"]
# For a key that only our own learner reads. A backend at a service refuses it.
MegatronOnly = Annotated[_Value, "needs backend=megatron"]
