"""Track the groups that are being sampled, to tell how long steps wait for stragglers."""

import contextlib
import time
from collections.abc import Iterator

from offbeat.launch.storage.status import Backlog

_STRAGGLING_SHARE = 0.25  # of a batch


class RunningGroups:
    """The groups that have been admitted and have not finished."""

    def __init__(self, batch_size: int) -> None:
        self._few = max(1, int(batch_size * _STRAGGLING_SHARE))
        self._started: dict[int, tuple[float, str]] = {}  # the oldest first
        self._straggling_s, self._counted_to = 0.0, time.monotonic()

    @contextlib.contextmanager
    def group(self, group_id: int, task_id: str) -> Iterator[None]:
        self.straggling_s()
        self._started[group_id] = time.monotonic(), task_id
        try:
            yield
        finally:
            self.straggling_s()
            del self._started[group_id]

    def straggling_s(self) -> float:
        """The total time in which only a few groups were still running."""
        before, self._counted_to = self._counted_to, time.monotonic()
        if 0 < len(self._started) <= self._few:
            self._straggling_s += self._counted_to - before
        return self._straggling_s

    def backlog(self, free_slots: int, finished: int) -> Backlog:
        now = time.monotonic()
        start, task_id = next(iter(self._started.values()), (now, ""))
        return Backlog(free_slots, finished, len(self._started), task_id, round(now - start))
