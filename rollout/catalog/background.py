"""An event loop on a thread of its own, so that plain code can call async libraries and tools."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """Runs coroutines for callers on any thread, and blocks each until its result is ready."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        async def guarded() -> T:
            try:
                return await work
            except SystemExit as error:  # which would end the loop
                raise RuntimeError(f"it raised {error!r}") from None

        return asyncio.run_coroutine_threadsafe(guarded(), self._loop).result()

    def close(self) -> None:
        async def end_tasks() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                if not task.cancelling():  # or it would stop killing its stuck MCP server
                    task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.run(end_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
