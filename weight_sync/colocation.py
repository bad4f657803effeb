"""With engine.colocate, the learner and the engines take turns with the GPUs' memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from offbeat.launch.fleet.members import LiveEngine, on_each
from offbeat.runtime.process_handle import ProcessHandle
from offbeat.runtime.supervisor import Changes


class Turns:
    """Each side keeps the memory until the other asks for it. Without colocation, none waits."""

    def __init__(self, are_needed: bool, engines: list[LiveEngine]) -> None:
        self._are_needed, self._engines = are_needed, engines  # the fleet's own list
        self._lock = asyncio.Lock()
        self._rest_learner: Callable[[], Awaitable[None]] | None = None
        self._engine_turns = 0  # several engines may start at once
        self._started: set[ProcessHandle] = set()
        self._changes = Changes()

    async def put_engines_to_sleep(self) -> None:
        """They serve nothing until their next sync."""
        ours = [engine for engine in self._engines if engine.is_managed and self._are_needed]
        await on_each(ours, LiveEngine.sleep)
        # One that was lost, or failed to start, holds its memory until it has been killed.
        for handle in self._started - {engine.handle for engine in self._engines}:
            await handle.closed.wait()
            self._started.discard(handle)

    @contextlib.asynccontextmanager
    async def for_learner(self, rest: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """`rest` is called when the engines next need the memory."""
        async with self._lock:
            if self._are_needed:
                await self._changes.until(lambda: not self._engine_turns)
                await self.put_engines_to_sleep()
                self._rest_learner = rest
            yield

    @contextlib.asynccontextmanager
    async def for_engines(self, starting: ProcessHandle | None = None) -> AsyncIterator[None]:
        """For the start of an engine, or to wake those that sleep."""
        if self._are_needed:
            async with self._lock:
                if rest := self._rest_learner:
                    await rest()
                    self._rest_learner = None
            self._started |= {starting} if starting else set()
        self._engine_turns += 1
        try:
            yield
        finally:
            self._engine_turns -= 1
            self._changes.notify()
