"""Runs the work that clients submit and later poll for, and keeps each model's work in order."""

import asyncio
import contextlib
import heapq
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from offbeat.runtime.process_handle import Lost
from offbeat.runtime.supervisor import Changes
from offbeat.serving.errors import Busy, Failed, NotFound, Refused

log = logging.getLogger(__name__)

Payload = bytes | dict[str, Any]  # protobuf or JSON
Work = Callable[[], Awaitable[Payload]]

MAX_PENDING = 16_384
MAX_PENDING_BYTES = 1 << 30
KEPT_S = 600  # a result that nobody has fetched
KEPT_AFTER_FETCH_S = 60  # since the reply may have been lost
GAP_S = 3


class Futures:
    """The tasks behind request ids. Each result is kept for a while, for its client to fetch."""

    def __init__(self, on_loss: Callable[[Lost], None]) -> None:
        self._tasks: dict[str, asyncio.Task[Payload]] = {}
        self._pending = self._pending_bytes = 0
        self._on_loss = on_loss

    def submit(self, request_id: str, work: Work, size_bytes: int = 0) -> asyncio.Task[Payload]:
        """Start the work, unless its id is known, which means that the client is retrying."""
        if known := self._tasks.get(request_id):
            return known
        if self._pending == MAX_PENDING or self._pending_bytes + size_bytes > MAX_PENDING_BYTES:
            raise Busy("The server has too much work waiting.")
        self._pending, self._pending_bytes = self._pending + 1, self._pending_bytes + size_bytes

        def done(task: object) -> None:
            self._pending, self._pending_bytes = self._pending - 1, self._pending_bytes - size_bytes
            self._forget(request_id, KEPT_S)

        task = self._tasks[request_id] = asyncio.create_task(self._outcome(request_id, work))
        task.add_done_callback(done)
        return task

    async def result(self, request_id: str, timeout_s: float) -> Payload | None:
        """Wait for a request's result, and return None if it is still pending at the timeout."""
        if not (task := self._tasks.get(request_id)):
            raise NotFound(f"There is no request {request_id!r:.200}. Was the server restarted?")
        await asyncio.wait([task], timeout=timeout_s)
        if not task.done():
            return None
        self._forget(request_id, KEPT_AFTER_FETCH_S)
        return _failure("The request was cancelled.") if task.cancelled() else task.result()

    def cancel(self, request_id: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _forget(self, request_id: str, after_s: float) -> None:
        def forget() -> None:
            if (task := self._tasks.get(request_id)) and task.done():
                del self._tasks[request_id]

        asyncio.get_running_loop().call_later(after_s, forget)

    async def _outcome(self, request_id: str, work: Work) -> Payload:
        """Run the work. An error becomes a result, as the SDK would retry an HTTP 500 forever."""
        try:
            return await work()
        except Refused as error:
            return _failure(str(error), "user")
        except Lost as error:
            self._on_loss(error)
            return _failure(f"The server has lost its learner, and stops. {error}")
        except Exception as error:
            log.exception("%s failed.", request_id)
            return _failure(str(error) if isinstance(error, Failed) else repr(error))


def _failure(message: str, category: str = "server") -> Payload:
    return {"error": message, "category": category}


class Order:
    """Runs one model's requests one at a time, in the order of their `seq_id`, from 1.

    A number that is still missing after GAP_S is skipped. Its request was refused before it had
    a future, or never left the client, and it must not hold up those behind it.
    """

    def __init__(self, gap_s: float = GAP_S) -> None:
        self._gap_s, self._last, self._is_taken = gap_s, 0, False
        self._waiting: list[int] = []  # a heap
        self._changes = Changes()

    @property
    def is_idle(self) -> bool:
        return not (self._is_taken or self._waiting)

    @contextlib.asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        if number <= self._last:
            raise Refused(f"seq_id {number} comes too late: {self._last} has had its turn.")
        heapq.heappush(self._waiting, number)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._gap_s):
                await self._changes.until(lambda: not self._is_taken and number == self._last + 1)
        await self._changes.until(lambda: not self._is_taken and number == self._waiting[0])
        self._last, self._is_taken = heapq.heappop(self._waiting), True
        try:
            yield
        finally:
            self._is_taken = False
            self._changes.notify()
