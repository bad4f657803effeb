"""What the world model learns from. This module loads no torch."""

from msgspec import Struct


class Transition(Struct, frozen=True):
    state: str
    action: str
    observation: str  # what followed
    outcome: float | None  # None where no score ever came of it
