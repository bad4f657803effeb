"""Run functions in a child process, so that a crash or a hang ends only the section that had it."""

import faulthandler
import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from offbeat.runtime.child_process import describe_exit
from offbeat.runtime.process_setup import long_lived

_GRACE_S = 5  # for a process past its deadline to write its stack and end


class Failure(Exception):
    """A section did not pass. The message explains why, so no traceback is printed."""


def _serve(pipe: Connection, stack_file: Path) -> None:
    with stack_file.open("w") as stacks:
        faulthandler.enable(stacks)
        with long_lived():
            import transformers.modeling_utils  # noqa: F401
        pipe.send(None)
        while True:
            try:
                function, args, deadline = pipe.recv()
            except EOFError:
                return
            # This timer also fires while the process is stuck in native code.
            left_s = max(deadline - time.monotonic(), 1e-3)
            faulthandler.dump_traceback_later(left_s, file=stacks, exit=True)
            try:
                reply = function(*args), None
            except Exception:
                reply = None, traceback.format_exc()
            faulthandler.cancel_dump_traceback_later()
            pipe.send(reply)


class _Process:
    """One child process, which runs the functions that it is sent over a pipe."""

    def __init__(self, scratch: Path) -> None:
        self.is_used = False
        self._stack_file = Path(tempfile.mkdtemp(dir=scratch)) / "stack.txt"
        self._stack_file.touch()
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(theirs, self._stack_file))
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], deadline: float) -> Any:
        def receive() -> Any:
            if not self._pipe.poll(max(deadline - time.monotonic(), 0) + _GRACE_S):
                raise EOFError
            return self._pipe.recv()

        try:
            if not self.is_used:
                receive()  # until its imports are done, a large message would block us
                self.is_used = True
            self._pipe.send((function, args, deadline))
            result, error = receive()
        except (EOFError, ConnectionError):
            is_late = time.monotonic() >= deadline
            self._process.join(0 if is_late else _GRACE_S)
            self.end()
            cause = "passed its deadline" if is_late else describe_exit(self._process.exitcode)
            stack = self._stack_file.read_text()
            raise Failure(f"The section's process {cause}.\n{stack}") from None
        if error:
            raise Failure(error)
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.join()


class Worker:
    """Runs functions in a child process, and replaces that process after a failure.

    Only the end of a process surely frees a GPU's memory. So on a GPU each measurement gets a new
    process, while the next process does its imports. On a CPU the imports take longer than the
    work, so one process serves until something fails.
    """

    def __init__(self, scratch: Path, on_gpu: bool) -> None:
        self.deadline = 0.0  # by time.monotonic, for all calls until it is set again
        self._scratch, self._on_gpu = scratch, on_gpu
        self._processes: list[_Process] = []

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        while len(self._processes) < (2 if self._on_gpu else 1):
            self._processes.append(_Process(self._scratch))
        try:
            return self._processes[0].call(function, args, self.deadline)
        except Failure:
            self._processes.pop(0).end()
            raise

    def free_gpu(self) -> None:
        if self._on_gpu and self._processes and self._processes[0].is_used:
            self._processes.pop(0).end()

    def close(self) -> None:
        while self._processes:
            self._processes.pop().end()
