"""A running actor, as the controller tracks it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from offbeat.runtime.process_handle import ProcessHandle
from offbeat.runtime.rpc import Crashed, Peer, Unreachable

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(eq=False)
class LiveActor:
    """One actor's connection and load. A replacement is a new object."""

    handle: ProcessHandle
    peer: Peer
    episodes: int = 0  # that it is running

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call the actor, or raise Lost if it is gone. An unexpected error in it ends it too."""
        try:
            async with self.handle.guard():
                return await self.peer.call(method, *args, **kwargs)
        except (Unreachable, Crashed) as error:
            raise await self.handle.blame(error) from None
