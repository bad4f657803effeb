"""Wait for calls to several learner ranks."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import TypeVar

from offbeat.runtime.process_handle import Lost
from offbeat.runtime.rpc import Crashed, Peer, Unreachable

T = TypeVar("T")


async def all_within(
    timeout_s: float,
    calls: Mapping[Peer, Awaitable[T]],
    duty: str = "finish within run.timeout_s={:g}",
) -> list[T]:
    """A rank whose computation is stuck still answers pings, so each call has a deadline."""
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
