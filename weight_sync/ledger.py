"""Admission and batching under a hard bound on lag. Pure: no I/O and no clock.

Version v is the weights after step v, so step s trains version s - 1. A group admitted while the
engines hold version v samples with v or newer, so it may train up to step v + 1 + max_lag.
docs/architecture.md shows that the rules here keep the bound, drop nothing and never deadlock.
"""

import heapq
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Lease:
    """Permission to sample one group."""

    group_id: int
    last_step: int  # the group must be trained by this step


class Ledger:
    def __init__(self, steps: int, seats_per_step: int, max_lag: int) -> None:
        self.next_step = 1
        self._steps, self._seats, self._max_lag = steps, seats_per_step, max_lag
        self._admitted = 0
        self._running: dict[int, Lease] = {}
        self._finished: list[tuple[int, int]] = []  # a heap of (last step, group id)
        self._due: Counter[int] = Counter()  # groups in no batch yet, by last step

    @property
    def running(self) -> int:
        return len(self._running)

    def admit(self, version: int) -> list[Lease]:
        """Call when every engine holds `version`. Leases all the seats up to its last step."""
        last_step = min(version + 1 + self._max_lag, self._steps)
        leases = [Lease(id, last_step) for id in range(self._admitted, last_step * self._seats)]
        self._admitted += len(leases)
        self._running.update((lease.group_id, lease) for lease in leases)
        self._due.update(lease.last_step for lease in leases)
        return leases

    def finish(self, group_id: int) -> None:
        """A group that failed finishes too. It keeps its seat, and leaves its batch short."""
        heapq.heappush(self._finished, (self._running.pop(group_id).last_step, group_id))

    def take_batch(self) -> list[int] | None:
        """The next step's groups, or None while it has to wait."""
        if len(self._finished) < self._seats:
            return None
        batch = heapq.nsmallest(self._seats, self._finished)
        left = self._due - Counter(last_step for last_step, _ in batch)
        needed = 0
        for last_step in sorted(left):
            needed += left[last_step]
            if needed > (last_step - self.next_step) * self._seats:
                return None
        for _ in batch:
            heapq.heappop(self._finished)
        self._due = left
        self.next_step += 1
        return sorted(group_id for _, group_id in batch)
