"""Run the controller's tasks, and end them all at the first error that nothing recovers from."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from offbeat.runtime.process_handle import CAUSE_GRACE_S, Lost, ProcessHandle

T = TypeVar("T")

_CANCEL_AGAIN_S = 5  # a library may have swallowed the first


class Background(Protocol):
    """Starts a task whose error ends the run. `Supervisor.background` is one."""

    def __call__(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]: ...


class Changes:
    """A condition variable without a lock: `notify` makes each waiter test its condition again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()

    async def next(self) -> None:
        await self._event.wait()


class Supervisor:
    """Owns a set of tasks, and reports the first cause of a failure and not its consequences."""

    def __init__(self) -> None:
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
            if isinstance(error, Lost):
                task.cancel()
                await asyncio.wait([self._first_death], timeout=CAUSE_GRACE_S)
            raise self._first_death.result() if self._first_death.done() else error
        finally:
            while self._tasks:
                for pending in self._tasks:
                    pending.cancel()
                await asyncio.wait(self._tasks, timeout=_CANCEL_AGAIN_S)

    def background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` as a task whose error ends the run."""

        def done(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if error := None if task.cancelled() else task.exception():
                self.fail(error)

        task = asyncio.create_task(work)
        task.add_done_callback(done)
        self._tasks.add(task)
        return task

    def fail(self, error: BaseException) -> None:
        if not self._first_error.done():
            self._first_error.set_result(error)

    def depend_on(self, handle: ProcessHandle) -> None:
        """Fail as soon as this role is lost."""

        def died() -> None:
            if not self._first_death.done():
                self._first_death.set_result(Lost(handle.cause))
            self.fail(Lost(handle.cause))

        handle.on_end(died)
