"""Make calls to several processes at once, under one deadline."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from offbeat.runtime.process_handle import Lost
from offbeat.runtime.rpc import Crashed, Peer, Unreachable

P = ParamSpec("P")
T = TypeVar("T")


async def call_all(
    timeout_s: float,
    peers: Iterable[Peer],
    method: Callable[Concatenate[Any, P], Awaitable[T]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> list[T]:
    """Make one call on each peer, as `all_within` does."""
    return await all_within(timeout_s, {peer: peer.call(method, *args, **kwargs) for peer in peers})


async def all_within(
    timeout_s: float,
    calls: Mapping[Peer, Awaitable[T]],
    duty: str = "finish within run.timeout_s={:g}",
) -> list[T]:
    """Gather the calls' results, or raise Lost, naming the peers that failed or were late.

    A rank whose computation is stuck still answers pings, which is why these calls have a deadline.
    """
    tasks = {peer: asyncio.ensure_future(call) for peer, call in calls.items()}
    try:
        async with asyncio.timeout(timeout_s):
            return await asyncio.gather(*tasks.values())
    except TimeoutError:
        late = ", ".join(str(peer.address) for peer, task in tasks.items() if task.cancelled())
        raise Lost(f"{late} did not {duty.format(timeout_s)}.") from None
    except (Unreachable, Crashed) as error:
        raise Lost(str(error)) from None
    finally:
        for task in tasks.values():
            task.cancel()
