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


@dataclass(frozen=True)
class LedgerState:
    """What a checkpoint keeps. A group's id is also its position in the order of tasks."""

    step: int = 0  # the last that was trained
    admitted: int = 0
    leases: tuple[Lease, ...] = ()  # of the groups that are admitted and not trained


class Ledger:
    def __init__(
        self, steps: int, seats_per_step: int, max_lag: int, state: LedgerState | None = None
    ) -> None:
        """All of the state's leases count as running."""
        state = state or LedgerState()
        self.next_step = state.step + 1
        self._steps, self._seats, self._max_lag = steps, seats_per_step, max_lag
        self._admitted = state.admitted
        self._running = {lease.group_id: lease for lease in state.leases}
        self._finished: dict[int, Lease] = {}
        self._due = Counter(lease.last_step for lease in state.leases)  # untrained, by last step

    @property
    def state(self) -> LedgerState:
        leases = (lease for _, lease in sorted((self._running | self._finished).items()))
        return LedgerState(self.next_step - 1, self._admitted, tuple(leases))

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
        self._finished[group_id] = self._running.pop(group_id)

    def reopen(self, group_id: int) -> None:
        """A finished group was lost. Sampled again, with newer weights, it keeps its deadline."""
        self._running[group_id] = self._finished.pop(group_id)

    def next_batch(self) -> list[int] | None:
        """The next step's groups, or None while it has to wait."""
        if len(self._finished) < self._seats:
            return None
        batch = heapq.nsmallest(self._seats, self._finished.values(), key=_urgency)
        left = self._due - Counter(lease.last_step for lease in batch)
        needed = 0
        for last_step in sorted(left):
            needed += left[last_step]
            if needed > (last_step - self.next_step) * self._seats:
                return None
        return sorted(lease.group_id for lease in batch)

    def train(self, batch: list[int]) -> None:
        """Call with what `next_batch` gave, once the learner has those groups."""
        self._due -= Counter(self._finished.pop(group_id).last_step for group_id in batch)
        self.next_step += 1


def _urgency(lease: Lease) -> tuple[int, int]:
    return lease.last_step, lease.group_id
