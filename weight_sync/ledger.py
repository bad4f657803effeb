"""The staleness scheduler, which keeps a hard bound on lag. It has no I/O and no clock.

A group is all the episodes that are sampled for one prompt, and each step's batch has a fixed
number of slots for groups. Version v is the weights after step v, so step s trains version s - 1. A
group admitted while the engines hold version v samples with v or newer, so it may train up to step
v + 1 + max_lag. docs/architecture.md shows that the rules here keep the bound, drop nothing and
never deadlock.
"""

import heapq
from collections import Counter
from dataclasses import dataclass

_LEAST_KEEP_RATE = 0.25  # so at most four groups run for one slot
_FEWEST_REMEMBERED = 32


@dataclass(frozen=True, slots=True)
class Lease:
    """Permission to sample one group."""

    group_id: int
    last_step: int  # the group must be trained by this step


@dataclass(frozen=True)
class LedgerState:
    """What a checkpoint keeps of the ledger. A group's id is its position in the order of tasks."""

    step: int = 0  # the last that was trained
    admitted: int = 0
    leases: tuple[Lease, ...] = ()  # of the groups that are admitted and not trained
    lag: int | None = None  # the working lag
    keep_rate: float = 1.0  # the share of recent groups that no filter discarded


class Ledger:
    """Decides when groups may start sampling, and which finished groups form each batch.

    No trained token is more than `max_lag` steps stale. A group is admitted, finishes, fills a slot
    of the next step, and is trained with that step.
    """

    def __init__(
        self,
        steps: int,
        slots_per_step: int,
        max_lag: int,
        state: LedgerState | None = None,
        waits: bool = True,
    ) -> None:
        """The leases of `state` count as running. Unless it `waits`, a group may be overdue."""
        state = state or LedgerState()
        self.next_step = state.step + 1
        self.lag = max_lag if state.lag is None else state.lag  # a LagController may lower it
        self.free_slots = slots_per_step  # of the next step
        self._steps, self._slots, self._waits = steps, slots_per_step, waits
        self._admitted, self._keep_rate = state.admitted, state.keep_rate
        self._observed = state.admitted
        self._outcomes: dict[int, bool] = {}
        self._horizon = max((lease.last_step for lease in state.leases), default=state.step)
        self._leases = {lease.group_id: lease for lease in state.leases}
        self._batched: list[int] = []  # the groups in the next step's slots
        # These two are by last step, and leave out groups that have a slot.
        self._due = Counter(lease.last_step for lease in state.leases)
        self._finished: dict[int, set[int]] = {last_step: set() for last_step in self._due}

    @property
    def state(self) -> LedgerState:
        """The state to save. A group in a slot keeps its lease until its step is trained."""
        leases = tuple(lease for _, lease in sorted(self._leases.items()))
        return LedgerState(self.next_step - 1, self._admitted, leases, self.lag, self._keep_rate)

    def admit(self, version: int) -> list[Lease]:
        """Lease groups for all slots that `version` may fill. Call it once all engines have it."""
        likely = int(self._due.total() * self._keep_rate)
        covered = max(self._open_slots(), self._finished_count(), likely)
        self._horizon = max(self._horizon, min(version + 1 + self.lag, self._steps))
        return self._book(max(self._open_slots() - covered, self._shortfall()))

    def finish(self, group_id: int) -> None:
        """Note that a group has ended. A failed group takes a slot too, so its batch is short."""
        self._finished[self._leases[group_id].last_step].add(group_id)
        self._observe(group_id, is_kept=True)

    def discard(self, group_id: int, replace: bool = True) -> list[Lease]:
        """Drop a group that a filter has refused, and give any leases that take its place.

        Refused groups often end first, so it books more only once those left can't fill the slots.
        """
        self._forget(self._leases.pop(group_id).last_step)
        self._observe(group_id, is_kept=False)
        return self._book(self._shortfall()) if replace else []

    @property
    def is_short(self) -> bool:
        """Whether every group has ended, and they still don't fill the next step."""
        return self._due.total() == self._finished_count() < self.free_slots

    def shrink_batch(self) -> None:
        """Give up the next step's slots that no finished group could fill."""
        self.free_slots = min(self.free_slots, self._finished_count())

    def reopen(self, group_id: int) -> None:
        """Count a finished group that was lost as running again. It keeps its last step."""
        self._finished[self._leases[group_id].last_step].remove(group_id)

    def eligible_count(self) -> int:
        """The number of eligible groups. It is cheap enough to ask each time that one finishes."""
        return sum(self._quotas().values())

    def completes(self, count: int) -> bool:
        """Whether the next step's batch is complete once `count` eligible groups have slots."""
        due = (last_step for last_step in self._due if self._must_train(last_step))
        is_awaited = any(len(self._finished[step]) < self._due[step] for step in due)
        return count >= self.free_slots and not is_awaited

    def eligible(self) -> list[int]:
        """The finished groups that can take slots now, so that no other misses its last step."""
        quotas = self._quotas().items()
        return sorted(id for due, n in quotas for id in heapq.nsmallest(n, self._finished[due]))

    def fill_slots(self, group_ids: list[int]) -> None:
        """Put the groups that `eligible` gave into the next step, once the learner has them."""
        for group_id in group_ids:
            last_step = self._leases[group_id].last_step
            self._finished[last_step].remove(group_id)
            self._forget(last_step)
        self._batched += group_ids
        self.free_slots = max(0, self.free_slots - len(group_ids))

    def train(self) -> None:
        """Move on to the next step. Call it when the batch is complete."""
        for group_id in self._batched:
            del self._leases[group_id]
        self._batched, self.free_slots = [], self._slots
        self.next_step += 1

    def _open_slots(self) -> int:
        """The unfilled slots of all steps that groups have been admitted for."""
        return self.free_slots + (self._horizon - self.next_step) * self._slots

    def _shortfall(self) -> int:
        return self._open_slots() - self._due.total()

    def _book(self, slots: int) -> list[Lease]:
        """Lease so many groups that a filter is likely to keep enough for these slots."""
        count = round(slots / max(self._keep_rate, _LEAST_KEEP_RATE))
        ids = range(self._admitted, self._admitted + count)
        leases = [Lease(id, self._horizon) for id in ids]
        if leases:
            self._admitted += len(leases)
            self._leases.update((lease.group_id, lease) for lease in leases)
            self._due[self._horizon] += len(leases)
            self._finished.setdefault(self._horizon, set())
        return leases

    def _observe(self, group_id: int, is_kept: bool) -> None:
        """Update the keep rate in the order of admission, as the order of finishing is biased."""
        if group_id >= self._observed:
            self._outcomes[group_id] = is_kept
        while self._observed in self._outcomes:
            gap = self._outcomes.pop(self._observed) - self._keep_rate
            self._keep_rate += gap / max(2 * self._slots, _FEWEST_REMEMBERED)
            self._observed += 1

    def _finished_count(self) -> int:
        return sum(map(len, self._finished.values()))

    def _forget(self, last_step: int) -> None:
        self._due[last_step] -= 1
        if not self._due[last_step]:
            del self._due[last_step], self._finished[last_step]

    def _must_train(self, last_step: int) -> bool:
        """Whether such groups must be in the next step. If they are too many, they enlarge it."""
        return last_step <= self.next_step and (self._waits or self.next_step == self._steps)

    def _quotas(self) -> dict[int, int]:
        """For each last step, how many of its finished groups may take slots now."""
        quotas, free = {}, self.free_slots
        left = reserved = 0
        # Groups at their last step go before overdue ones, which have less to lose.
        for last_step in sorted(self._due, key=lambda due: (due != self.next_step, due)):
            ready, room = len(self._finished[last_step]), max(0, free - reserved)
            quotas[last_step] = ready if self._must_train(last_step) else min(ready, room)
            free -= quotas[last_step]
            left += self._due[last_step] - quotas[last_step]
            if self._waits:
                reserved = max(reserved, left - (last_step - self.next_step) * self._slots)
        return quotas
