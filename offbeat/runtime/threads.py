"""Call a blocking function from async code."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Run a function on a new thread. In a pool, calls that wait on a model would queue up."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except Exception as error:
                # asyncio's futures can't hold a StopIteration.
                is_stop = isinstance(error, StopIteration)
                future.set_exception(RuntimeError(repr(error)) if is_stop else error)
            except BaseException as error:
                future.set_exception(RuntimeError(f"it raised {error!r}"))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
