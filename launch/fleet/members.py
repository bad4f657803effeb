"""A live actor or engine, as the controller's parts hold it. A replacement is another object."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from offbeat.rollout.engines.client import Adapter, EngineClient, EngineError
from offbeat.runtime.process_handle import Lost, ProcessHandle
from offbeat.runtime.rpc import Crashed, Peer, Unreachable
from offbeat.weight_sync.engine_layout import EngineLayout

P = ParamSpec("P")
T = TypeVar("T")

_BRIEF_TIMEOUT_S = 3


@dataclass(eq=False)
class LiveActor:
    handle: ProcessHandle
    peer: Peer
    episodes: int = 0  # that it is running

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Raises Lost if the actor is gone. An unexpected error in it ends it too."""
        try:
            async with self.handle.guard():
                return await self.peer.call(method, *args, **kwargs)
        except (Unreachable, Crashed) as error:
            raise await self.handle.blame(error) from None


@dataclass(eq=False)
class LiveEngine:
    handle: ProcessHandle
    client: EngineClient
    layout: EngineLayout
    is_managed: bool  # we started it
    version: int | None = None  # of the weights that it serves; None while it serves nothing
    syncs: int = 0  # the versions that it has had
    last_synced: int | None = None
    paused_at: float | None = None
    is_loading: bool = False  # its scheduler may be silent for long
    is_asleep: bool = False  # it has given its GPU memory to the learner
    adapter: Adapter | None = None  # for new groups
    adapter_groups: Counter[str] = field(default_factory=Counter)  # that run, by adapter name

    def note_sync(self, version: int) -> None:
        self.syncs += version != self.last_synced
        self.version = self.last_synced = version

    async def pause(self, mode: str) -> None:
        if self.version is not None:
            self.version, self.paused_at = None, time.monotonic()
            await self.client.pause(mode)

    async def sleep(self) -> None:
        if not self.is_asleep:
            await self.pause("retract")
            with self.loading():
                await self.client.release_memory()
            self.is_asleep = True

    async def wake(self) -> None:
        if self.is_asleep:
            with self.loading():
                await self.client.reclaim_memory()
            self.is_asleep = False

    @contextlib.contextmanager
    def running_group(self) -> Iterator[Adapter | None]:
        """Gives the adapter to use, which stays loaded meanwhile."""
        held = Counter([self.adapter.name] if self.adapter else [])
        self.adapter_groups += held
        try:
            yield self.adapter
        finally:
            self.adapter_groups -= held

    @contextlib.asynccontextmanager
    async def answerable(self) -> AsyncIterator[None]:
        """The block raises Lost if the engine is gone. An engine error in it ends the engine."""
        try:
            async with self.handle.guard():
                yield
        except EngineError as error:
            raise await self.handle.blame(error) from None

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False


async def on_each(engines: list[LiveEngine], act: Callable[[LiveEngine], Awaitable[None]]) -> None:
    """An engine for which it fails is ended, and the others go on."""

    async def on_one(engine: LiveEngine) -> None:
        with contextlib.suppress(Lost):
            async with engine.answerable():
                await act(engine)

    await asyncio.gather(*map(on_one, engines))


async def briefly(call: Awaitable[None]) -> None:
    """A courtesy to an engine that may be gone."""
    with contextlib.suppress(TimeoutError, EngineError):
        async with asyncio.timeout(_BRIEF_TIMEOUT_S):
            await call
