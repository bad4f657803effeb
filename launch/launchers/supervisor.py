"""Watch a run's processes and background tasks, and end the run at the first failure."""

import asyncio
import socket
import subprocess
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from offbeat.configs.errors import ConfigError, DataError, RunError
from offbeat.rollout.lifeline import Child, describe_exit

T = TypeVar("T")

_HEARTBEAT_S = 1
_CAUSE_GRACE_S = 2
_LOG_TAIL_BYTES = 2000


class Supervisor:
    def __init__(self, stall_timeout_s: float) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._children: list[Child] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        loop = asyncio.get_running_loop()
        self._first_error: asyncio.Future[BaseException] = loop.create_future()
        self._first_death: asyncio.Future[BaseException] = loop.create_future()

    async def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Give `main`'s result, or raise the first cause. Background tasks end either way."""
        task = self.background(main)
        try:
            outcomes: list[asyncio.Future[Any]] = [task, self._first_error]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if task.done() and not task.exception():
                return task.result()
            error = await self._first_error
            if not isinstance(error, ConfigError | DataError):
                # When a process dies, its peers may complain before we hear of it.
                await asyncio.wait([self._first_death], timeout=_CAUSE_GRACE_S)
            raise self._first_death.result() if self._first_death.done() else error
        finally:
            for pending in self._tasks:
                pending.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def kill_children(self) -> None:
        await asyncio.gather(*(child.kill() for child in self._children))

    def background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` as a task whose error ends the run."""

        def done(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not self._first_error.done():
                self._first_error.set_result(error)

        task = asyncio.create_task(work)
        task.add_done_callback(done)
        self._tasks.add(task)
        return task

    async def spawn(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Path
    ) -> None:
        with log.open("ab") as file:
            child = await Child.start(command, env=env, stdout=file, stderr=subprocess.STDOUT)
        self._children.append(child)

        async def wait_for_exit() -> None:
            ending = describe_exit(await child.process.wait())
            where = f"{name} on {socket.gethostname()} (pid {child.process.pid})"
            raise self._death(f"{where} {ending}.{_tail(log)}")

        self.background(wait_for_exit())

    def watch(self, name: str, ping: Callable[[], Awaitable[object]]) -> None:
        """End the run if `ping` fails twice running, or goes unanswered for too long."""

        async def answered() -> None:
            try:
                await ping()
            except RunError:
                await asyncio.sleep(_HEARTBEAT_S)
                await ping()

        async def heartbeat() -> None:
            while True:
                reply, silent_s = self.background(answered()), 0
                # Counting beats, not reading a clock, forgives a pause of this process itself.
                while not (await asyncio.wait([reply], timeout=_HEARTBEAT_S))[0]:
                    silent_s += _HEARTBEAT_S
                    if silent_s >= self._stall_timeout_s:
                        raise self._death(
                            f"{name} has not answered for {silent_s} s (run.stall_timeout_s)."
                        )
                await asyncio.sleep(_HEARTBEAT_S)

        self.background(heartbeat())

    def _death(self, message: str) -> RunError:
        error = RunError(message)
        if not self._first_death.done():
            self._first_death.set_result(error)
        return error


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()[-12:]
    return "\n    ".join([f" Its log is {log}" + (", which ends:" if lines else "."), *lines])
