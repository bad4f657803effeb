"""Who may use the GPUs' memory, when the learner and the engines share them (`engine.colocate`)."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from offbeat.runtime.process_handle import ProcessHandle
from offbeat.runtime.supervisor import Changes
from offbeat.weight_sync.live_engine import LiveEngine, on_each

Offload = Callable[[bool], Awaitable[object]]  # moves the learner to the host, or with False, back


class GpuSharing(Protocol):
    """Gives the GPUs' memory to the side that is about to use it."""

    allows_overlap: bool  # the learner and the engines may compute at the same time

    async def admit_learner(self, offload: Offload) -> None:
        """Make room for the learner before it loads its model."""

    def for_learner(self) -> AbstractAsyncContextManager[None]:
        """Enter this around anything that touches the learner's tensors."""

    def for_engines(
        self, waking: list[LiveEngine], starting: ProcessHandle | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Enter this to give weights to the `waking` engines, or to start a new engine."""


class SeparateGpus:
    """The usual case: each side keeps its own memory, so neither waits."""

    allows_overlap = True

    async def admit_learner(self, offload: Offload) -> None:
        pass

    def for_learner(self) -> AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    def for_engines(
        self, waking: list[LiveEngine], starting: ProcessHandle | None = None
    ) -> AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()


class Colocation:
    """The learner and the engines alternate. Each keeps the memory until the other asks for it.

    Engines that have released their memory serve nothing until their next sync.
    """

    allows_overlap = False

    def __init__(self, engines: list[LiveEngine]) -> None:
        self._engines = engines  # the fleet's own list, which changes as engines come and go
        self._lock = asyncio.Lock()
        self._is_offloaded = self._learner_has_gpus = False
        self._engine_users = 0  # several engines may start at once
        self._started: set[ProcessHandle] = set()
        self._changes = Changes()

    async def admit_learner(self, offload: Offload) -> None:
        self._offload = offload
        await self._release_engines()

    @contextlib.asynccontextmanager
    async def for_learner(self) -> AsyncIterator[None]:
        async with self._lock:
            await self._changes.until(lambda: not self._engine_users)
            await self._release_engines()
            self._learner_has_gpus = True
            if self._is_offloaded:
                await self._offload(False)
                self._is_offloaded = False
            yield

    @contextlib.asynccontextmanager
    async def for_engines(
        self, waking: list[LiveEngine], starting: ProcessHandle | None = None
    ) -> AsyncIterator[None]:
        async with self._lock:
            if self._learner_has_gpus:
                self._is_offloaded = True
                await self._offload(True)
                self._learner_has_gpus = False
        self._started |= {starting} if starting else set()
        self._engine_users += 1
        try:
            await on_each([engine for engine in waking if engine.is_asleep], _wake)
            yield
        finally:
            self._engine_users -= 1
            self._changes.notify()

    async def _release_engines(self) -> None:
        await on_each([e for e in self._engines if e.is_managed and not e.is_asleep], _sleep)
        # An engine that was lost, or failed to start, holds its memory until it has been killed.
        for handle in self._started - {engine.handle for engine in self._engines}:
            await handle.closed.wait()
            self._started.discard(handle)


async def _sleep(engine: LiveEngine) -> None:
    await engine.pause("retract")
    with engine.loading():
        await engine.client.release_memory()
    engine.is_asleep = True


async def _wake(engine: LiveEngine) -> None:
    with engine.loading():
        await engine.client.reclaim_memory()
    engine.is_asleep = False
