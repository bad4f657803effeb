"""status.json: what a run is doing, or how it ended. Failing to write it never stops a run."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from offbeat.configs.hiding import hidden_in
from offbeat.configs.text import encodable
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.stop import Stopped

State = Literal["starting", "training", "exporting", "finished", "stopped", "failed"]


class Role(Struct, frozen=True):
    """The health of one process."""

    name: str
    health: Literal["starting", "up", "silent", "lost"]
    where: str
    detail: str = ""


class Backlog(Struct, frozen=True):
    """What the next batch is waiting for, as `offbeat status` shows it.

    The counts are of groups. A group is all the episodes that are sampled for one prompt.
    """

    free_seats: int  # the batch slots of the next step that no group fills yet
    finished: int  # and not in a batch yet
    running: int
    oldest_task: str
    oldest_s: int


class Status(Struct, frozen=True):
    """The content of status.json."""

    state: State
    phases_s: dict[str, int] = field(default_factory=dict)  # how long each has been under way
    backlog: Backlog | None = None
    roles: list[Role] = []
    error: str | None = None
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    written_at: float = field(default_factory=time.time)


def write(folder: RunFolder, status: Status) -> None:
    draft = folder.status.with_name(f".{folder.status.name}")
    with contextlib.suppress(OSError):
        draft.write_bytes(msgspec.json.encode(hidden_in(msgspec.to_builtins(status))))
        draft.replace(folder.status)


def read(folder: RunFolder) -> Status | None:
    try:
        return msgspec.json.decode(folder.status.read_bytes(), type=Status)
    except (OSError, msgspec.DecodeError):
        return None


@contextlib.contextmanager
def ending_noted(folder: RunFolder) -> Iterator[None]:
    """Write how the block ended: finished, stopped or failed."""
    write(folder, Status("starting"))
    ending = Status("finished")
    try:
        yield
    except (Stopped, KeyboardInterrupt):
        ending = Status("stopped")
        raise
    except Exception as error:
        ending = Status("failed", error=encodable(str(error) or repr(error)))
        raise
    finally:
        write(folder, replace(ending, written_at=time.time()))
