"""Choose an engine for each group. A group stays on one, so its prompt is computed once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class EnginePool:
    """Groups go to the engine with the fewest episodes, in the order in which they asked."""

    def __init__(self, engines: int, max_episodes: int) -> None:
        self.loads = [0] * engines
        self._max_episodes = max_episodes
        self._queue: deque[tuple[int, asyncio.Future[int]]] = deque()

    @asynccontextmanager
    async def seat(self, episodes: int) -> AsyncIterator[int]:
        """Wait for room, and give the engine's index."""
        granted: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._queue.append((episodes, granted))
        self._grant()
        try:
            yield await granted
        finally:
            if granted.done() and not granted.cancelled():
                self.loads[granted.result()] -= episodes
            self._grant()

    def _grant(self) -> None:
        while self._queue:
            episodes, granted = self._queue[0]
            if not granted.cancelled():
                load = min(self.loads)
                if load and load + episodes > self._max_episodes:  # an idle engine takes any group
                    return
                index = self.loads.index(load)
                self.loads[index] += episodes
                granted.set_result(index)
            self._queue.popleft()
