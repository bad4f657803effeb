"""The `run` section: the run folder and the deadlines."""

from typing import Annotated, Literal

from msgspec import Meta

from offbeat.configs.sections.base import Seconds, Section, Text


class RunConfig(Section, frozen=True):
    dir: Text | None = None
    """[The run folder](run-folder.md). The run that it holds [resumes](checkpoints.md#resuming).
    Default: `runs/DATE_TIME_PID`."""
    record: Literal["sample", "all"] = "sample"
    """Record about 4 MB of whole groups a step, or `all`."""
    trace: bool = False
    """Write a [timeline](run-folder.md#tracejson) of all roles."""
    stall_timeout_s: Annotated[float, Meta(ge=2, le=1e7)] = 120.0
    """A process is [lost](checkpoints.md#recovery) if it answers no ping for this long. Also the
    deadline for one bucket of a sync."""
    timeout_s: Seconds = 1800.0
    """Deadline for start-up, for an update, for a sync, for a save and for an engine's control
    call."""
