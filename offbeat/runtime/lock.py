"""A lock that gives a folder to one run at a time, on any file system.

It needs only exclusive creation, which NFS and Lustre have where `flock` may be missing. Its holder
touches a numbered file every second. Others watch that file, and compare no clocks. They take over
by creating the next number, which only one of them can.
"""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from offbeat.configs.errors import ConfigError

BEAT_S = 1.0
STALE_S = 60.0


class _Holder(Struct):
    host: str
    pid: int
    started: float  # tells the process from a later one with its pid
    pid_space: str | None  # equal wherever this pid means this process

    def has_ended(self) -> bool | None:
        """Whether the holder's process has ended, or None if that can't be seen from here."""
        if self.pid_space is None or self.pid_space != _pid_space():
            return None
        try:
            process = psutil.Process(self.pid)
            return _start_of(process) != self.started or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            # /proc may hide other users' processes.
            return None if psutil.pid_exists(self.pid) else True
        except psutil.Error:
            return None


def _start_of(process: psutil.Process) -> float:
    return round(process.create_time() - psutil.boot_time(), 2)  # so that the clock may be set


def _pid_space() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


@contextlib.contextmanager
def hold(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock during the block. `folder` is the lock's own, and is made and removed here."""
    mine = _acquire(folder, say)
    released = threading.Event()
    beating = threading.Thread(target=_beat, args=(mine, released), daemon=True)
    beating.start()
    try:
        yield
    finally:
        released.set()
        beating.join()
        with contextlib.suppress(OSError):
            mine.unlink()
            folder.rmdir()


def _numbers(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())


def _acquire(folder: Path, say: Callable[[str], None]) -> Path:
    me = _Holder(socket.gethostname(), os.getpid(), _start_of(psutil.Process()), _pid_space())
    while True:
        with contextlib.suppress(FileNotFoundError):  # the holder let go meanwhile
            folder.mkdir(parents=True, exist_ok=True)
            taken = _numbers(folder)
            if taken:
                _wait_until_stale(folder / str(taken[-1]), say)
            mine = folder / str(max(taken, default=0) + 1)
            try:
                with mine.open("xb") as file:
                    file.write(msgspec.json.encode(me))
            except FileExistsError:
                continue
            except OSError:
                mine.unlink(missing_ok=True)
                raise
            # While we waited, others may have come and gone, and counted anew.
            if set(_numbers(folder)) - set(taken) != {int(mine.name)}:
                mine.unlink()
                continue
            for number in taken:
                (folder / str(number)).unlink(missing_ok=True)
            return mine


def is_held(folder: Path, patience_s: float) -> bool | None:
    """Whether a live run holds the lock. None if its holder is silent for `patience_s`."""
    try:
        path = folder / str(_numbers(folder)[-1])
        if _holder(path)[1]:
            return False
        first, deadline = _last_beat(path), time.monotonic() + patience_s
        while _last_beat(path) == first:
            if time.monotonic() > deadline:
                return None
            time.sleep(BEAT_S / 10)
    except (FileNotFoundError, IndexError):
        return False
    return True


def is_abandoned(folder: Path) -> bool:
    """Whether the lock's holder is known to have ended, or has been silent for long."""
    numbers = _numbers(folder) if folder.exists() else []
    path = folder / str(numbers[-1]) if numbers else folder.parent
    if numbers and (has_ended := _holder(path)[1]) is not None:
        return has_ended
    return time.time() - path.stat().st_mtime > STALE_S and not is_held(folder, 4 * BEAT_S)


def _last_beat(path: Path) -> int:
    with path.open("rb") as file:  # opening makes NFS ask its server
        return os.fstat(file.fileno()).st_mtime_ns


def _holder(path: Path) -> tuple[str, bool | None]:
    """A name for the lock's holder, and whether it has ended."""
    try:
        holder = msgspec.json.decode(path.read_bytes(), type=_Holder)
    except msgspec.DecodeError:  # it is being written, or never was
        return "another run", None
    return f"pid {holder.pid} on {holder.host}", holder.has_ended()


def _wait_until_stale(path: Path, say: Callable[[str], None]) -> None:
    who, has_ended = _holder(path)
    if has_ended is None:
        first, has_ended = _last_beat(path), True
        for beat in range(round(STALE_S / BEAT_S)):
            if beat == 3:
                say(f"The folder's lock is held by {who}. Waiting up to {STALE_S:g} s for it.")
            time.sleep(BEAT_S)
            if _last_beat(path) != first:
                has_ended = False
                break
    if not has_ended:
        raise ConfigError(f"run.dir={path.parents[1]} is in use by {who}.")


def _beat(mine: Path, released: threading.Event) -> None:
    while not released.wait(BEAT_S):
        try:
            os.utime(mine)
        except FileNotFoundError:
            # We were stopped for so long that another run took over. Write nothing more.
            print(f"error: {mine.parents[1]} was removed or taken over.", file=sys.stderr)
            os._exit(1)
        except OSError:
            pass  # the file server may come back
