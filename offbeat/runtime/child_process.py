"""Start a child that can't outlive us, even if we get SIGKILL.

The child leads a process group. A shell in that group waits on a socket that only we hold, and
kills the group when that closes. It is a process rather than a thread of the child so that it works
for any program, and while the child is stuck in native code. On Linux, reaper.py stands between us
and the child, and then kills the descendants that have left the group.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from offbeat.runtime import reaper

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)  # ask a run to save and stop

_MAX_TEMP_PATH = 20
_GUARD = (
    "exec 3<&0 </dev/null; echo $$ >&3; "
    "(trap '' TERM USR1 USR2; read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & "
    'exec "$@" 3<&-'
)
_REAPER = (sys.executable, "-IS", reaper.__file__) if sys.platform == "linux" else ()
_GUARDED = (*_REAPER, "/bin/sh", "-c", _GUARD, "offbeat-guard")


class Child:
    """A guarded child, for async code. `pid` is its own; `process` relays its signals and exit."""

    def __init__(self, process: asyncio.subprocess.Process, link: socket.socket) -> None:
        self.process, self.pid, self._link = process, process.pid, link

    @classmethod
    async def start(cls, command: Sequence[str], **options: Any) -> "Child":
        """Start a command. `options` go to subprocess.Popen."""
        theirs, ours = socket.socketpair()
        ours.setblocking(False)
        try:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *_GUARDED, *command, stdin=theirs.fileno(), start_new_session=True, **options
                )
            child = cls(process, ours)
            child.pid = int(await asyncio.get_running_loop().sock_recv(ours, 32) or process.pid)
        except BaseException:
            ours.close()
            raise
        return child

    async def kill(self) -> None:
        """End the child and all that it started."""
        if self.process.returncode is None:
            _kill_group(self.pid)
        self._link.close()
        await self.process.wait()


@contextlib.contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a guarded child for as long as the block lasts, for code outside an event loop."""
    theirs, ours = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*_GUARDED, *command], stdin=theirs.fileno(), start_new_session=True, **options
        )
    with process, ours:
        pid = int(ours.recv(32) or process.pid)
        try:
            yield process
        finally:
            if process.poll() is None:
                _kill_group(pid)


@contextlib.contextmanager
def ending_new_children() -> Iterator[None]:
    """Kill the child processes that a block of the user's code has started, at its end."""
    import psutil

    before = set(psutil.Process().children())
    try:
        yield
    finally:
        for child in set(psutil.Process().children()) - before:
            with contextlib.suppress(psutil.Error):
                for process in [*child.children(recursive=True), child]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


@contextlib.contextmanager
def short_temporary_folder() -> Iterator[Path]:
    """A temporary folder with a short path, which is removed even if we are killed.

    Ray and SGLang put sockets deep below it, and a socket's path may have only 107 bytes.
    """
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp("", "ob-", parent if len(parent) <= _MAX_TEMP_PATH else "/tmp")
    # If we are killed, this shell removes it, once our other children have ended too.
    # It is a grandchild, since a Ray worker that loses its node kills its own children.
    script = 'exec 3<&0; (read -r _ <&3; sleep 1; rm -rf -- "$0") & wait'
    command = ["/bin/sh", "-c", script, folder]
    quiet, env = subprocess.DEVNULL, os.environ | {reaper.SPARED: "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=env, start_new_session=True
    ) as janitor:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            _kill_group(janitor.pid)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}"


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules, safe from files in the working directory."""
    from_checkout = Path(sys.modules["offbeat"].__path__[0]).parent == Path.cwd()
    return [sys.executable, *([] if from_checkout else ["-P"]), "-m", name]
