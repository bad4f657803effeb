"""The lines that a check reports. A mistake that would end the run is raised instead."""

from msgspec import Struct


class Note(Struct, frozen=True):
    """One fact or warning about the job, under a topic such as "data" or "memory"."""

    topic: str
    text: str
    is_warning: bool = False

    def describe(self) -> str:
        return f"{'warning' if self.is_warning else self.topic:<9}{self.text}"


def warning(topic: str, text: str) -> Note:
    return Note(topic, text, is_warning=True)
