"""A live actor or engine, as the controller's parts hold it. A replacement is another object."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from offbeat.launch.fleet.life import Life
from offbeat.launch.rpc import Crashed, Peer, Unreachable
from offbeat.rollout.engines.client import EngineClient, EngineError
from offbeat.weight_sync.engine_layout import EngineLayout

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(eq=False)
class LiveActor:
    life: Life
    peer: Peer
    episodes: int = 0  # that it is running

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Raises Lost if the actor is gone. An unexpected error in it ends it too."""
        try:
            async with self.life.guard():
                return await self.peer.call(method, *args, **kwargs)
        except (Unreachable, Crashed) as error:
            raise await self.life.blame(error) from None


@dataclass(eq=False)
class LiveEngine:
    life: Life
    client: EngineClient
    layout: EngineLayout
    is_ours: bool  # we started it
    version: int | None = None  # of the weights that it serves; None while it serves nothing
    syncs: int = 0
    is_loading: bool = False  # its scheduler may be silent for long

    @contextlib.asynccontextmanager
    async def answerable(self) -> AsyncIterator[None]:
        """The block raises Lost if the engine is gone. An engine error in it ends the engine."""
        try:
            async with self.life.guard():
                yield
        except EngineError as error:
            raise await self.life.blame(error) from None

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False
