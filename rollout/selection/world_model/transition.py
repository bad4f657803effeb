"""What the world model learns from. This module loads no torch."""

from msgspec import Struct


class Transition(Struct, frozen=True):
    """One step of experience: an action taken in a state, and what came of it."""

    state: str
    action: str
    observation: str  # what followed
    outcome: float | None  # None where no score ever came of it
