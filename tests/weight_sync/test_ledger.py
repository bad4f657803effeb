"""The lag bound, over thousands of random schedules."""

import heapq
import itertools
import random

import pytest

from offbeat.weight_sync.lag_controller import CALM_STEPS, LagController
from offbeat.weight_sync.ledger import Lease, Ledger


def take_batch(ledger):
    if ledger.eligible_count() < ledger.free_slots:
        return None
    ledger.fill_slots(batch := ledger.eligible())
    ledger.train()
    return batch


def simulate(seed, waits):
    """Groups finish and take slots, and versions reach the engines, in a random order."""
    rng = random.Random(seed)
    steps, slots, max_lag = rng.randint(1, 12), rng.randint(1, 4), rng.choice([0, 0, 1, 2, 4, 20])
    ledger = Ledger(steps, slots, max_lag, waits=waits)
    sampled_with, deadlines, running, finished, batched, batches = {}, {}, [], set(), [], []
    published, slow, accidents = -1, set(), rng.choice([0, 0.1])
    eagerness, governed = rng.choice([0, 0.5, 1]), rng.random() < 0.3
    while len(batches) < steps:
        if finished and rng.random() < accidents:  # an actor dies with a group
            lost = rng.choice(sorted(finished))
            finished.remove(lost)
            running.append(lost)
            ledger.reopen(lost)
        if rng.random() < accidents:  # the run resumes from a checkpoint of this moment
            ledger = Ledger(steps, slots, max_lag, ledger.state, waits)
            finished, batched = finished | set(batched), []
            for group_id in finished:
                ledger.finish(group_id)
        part = ledger.eligible()
        assert len(part) == ledger.eligible_count() and set(part) <= finished
        is_complete = len(batched) + len(part) == slots
        if not is_complete:
            step, ready = len(batches) + 1, finished | set(batched)
            assert not any_safe_batch(ready, running, deadlines, step, slots)
            assert waits or len(ready) < slots
        if rng.random() < (0.6 if is_complete else eagerness):
            ledger.fill_slots(part)
            finished, batched = finished - set(part), batched + part
        if not ledger.free_slots and published == len(batches):  # a step ends after its sync
            ledger.train()
            batches, batched = [*batches, batched], []
            ledger.lag = rng.randint(0, max_lag) if governed else max_lag
            continue
        moves = ["publish"] * (published < len(batches)) + ["finish"] * bool(running)
        assert moves or is_complete, "deadlock: nothing runs, and there is no batch"
        move = rng.choice(moves or [None])
        if move == "publish":
            published += 1
            for lease in ledger.admit(published):
                sampled_with[lease.group_id] = published
                deadlines[lease.group_id] = min(published + 1 + ledger.lag, steps)
                running.append(lease.group_id)
                if rng.random() < 0.2:
                    slow.add(lease.group_id)
        elif move == "finish":
            # Slow groups end only when nothing else can.
            group_id = rng.choice([id for id in running if id not in slow] or running)
            running.remove(group_id)
            finished.add(group_id)
            ledger.finish(group_id)
    return batches, sampled_with, (steps, slots, max_lag)


def any_safe_batch(finished, running, deadlines, step, slots):
    """By brute force: could some batch train now, and all other groups still be on time?"""
    for batch in itertools.islice(itertools.combinations(sorted(finished), slots), 200):
        rest = sorted(deadlines[id] for id in [*finished, *running] if id not in batch)
        if all(step + 1 + place // slots <= due for place, due in enumerate(rest)):
            return True
    return False


@pytest.mark.parametrize("waits", [True, False])
def test_bound_holds_nothing_is_dropped_and_nothing_waits_needlessly(waits):
    for seed in range(3000 if waits else 1000):
        batches, sampled_with, (steps, slots, max_lag) = simulate(seed, waits)
        assert [len(batch) for batch in batches] == [slots] * steps
        assert sorted(id for batch in batches for id in batch) == sorted(sampled_with)
        for step, batch in enumerate(batches, 1):
            lags = [step - 1 - sampled_with[id] for id in batch]
            assert min(lags) >= 0 and (max(lags) <= max_lag or not waits), seed


def test_a_slow_group_is_overtaken_until_its_last_step():
    ledger = Ledger(steps=10, slots_per_step=1, max_lag=2)
    assert ledger.admit(0) == [Lease(0, 3), Lease(1, 3), Lease(2, 3)]
    for step in (1, 2):
        ledger.finish(step)
        assert take_batch(ledger) == [step]
        assert ledger.admit(step) == [Lease(step + 2, step + 3)]
    ledger.finish(3)
    ledger.finish(4)
    assert take_batch(ledger) is None
    ledger.finish(0)
    assert take_batch(ledger) == [0]


def test_an_overdue_group_takes_no_slot_from_one_at_its_last_step():
    ledger = Ledger(steps=10, slots_per_step=1, max_lag=1, waits=False)
    for version, quick in enumerate((1, 2)):
        ledger.admit(version)
        ledger.finish(quick)
        assert take_batch(ledger) == [quick]
    assert ledger.admit(2) == [Lease(3, 4)]
    ledger.finish(3)
    assert take_batch(ledger) == [3]
    ledger.admit(3)
    ledger.finish(4)
    ledger.finish(0)
    assert ledger.eligible() == [0]  # group 4 can wait a step
    ledger.next_step += 1
    assert ledger.eligible() == [4]


def test_slots_end_with_the_run():
    ledger = Ledger(steps=2, slots_per_step=3, max_lag=4)
    assert [lease.last_step for lease in ledger.admit(0)] == [2] * 6
    assert ledger.admit(1) == []


def test_the_lag_controller_cuts_once_for_one_cause_and_climbs_back_to_the_bound():
    lag_controller = LagController(max_lag=4, max_kl=0.1)
    assert lag_controller.next_lag(4, batch_lag=4, kl=0.1) == 4
    assert lag_controller.next_lag(4, batch_lag=3, kl=0.2) == 2
    assert lag_controller.next_lag(2, batch_lag=4, kl=0.3) == 2  # admitted before the cut
    assert lag_controller.next_lag(2, batch_lag=0, kl=float("nan")) == 0
    assert {lag_controller.next_lag(0, batch_lag=0, kl=0.07) for _ in range(20)} == {0}
    lags = [0]
    for _ in range(6 * CALM_STEPS):
        lags.append(lag_controller.next_lag(lags[-1], lags[-1], kl=0.01))
    assert lags[::CALM_STEPS] == [0, 1, 2, 3, 4, 4, 4]


def simulate_with_a_filter(seed):
    rng = random.Random(seed)
    steps, slots, max_lag = rng.randint(1, 8), rng.randint(1, 5), rng.choice([0, 0, 1, 2, 5])
    waits, keep_rate = rng.random() < 0.8, rng.choice([0.1, 0.5, 0.9])
    ledger = Ledger(steps, slots, max_lag, waits=waits)
    sampled_with, running, finished, batched, filtered, batches = {}, [], [], [], [], []
    published, has_shrunk, has_given_up = -1, False, False

    def start(leases):
        sampled_with.update((lease.group_id, published) for lease in leases)
        running.extend(lease.group_id for lease in leases)

    while len(batches) < steps:
        if rng.random() < 0.02 and not has_shrunk:  # a resume
            ledger = Ledger(steps, slots, max_lag, ledger.state, waits)
            finished, batched = finished + batched, []
            for group_id in finished:
                ledger.finish(group_id)
        if ledger.is_short and published == len(batches):
            assert has_given_up
            ledger.shrink_batch()
            has_shrunk = True
        part = ledger.eligible()
        is_complete = ledger.completes(len(part))
        if rng.random() < 0.5:
            ledger.fill_slots(part)
            finished, batched = [id for id in finished if id not in part], batched + part
            if is_complete and published == len(batches):
                assert has_shrunk or len(batched) >= slots
                assert not waits or all(
                    len(batches) - sampled_with[id] <= max_lag for id in batched
                )
                ledger.train()
                batches, batched, has_shrunk = [*batches, batched], [], False
                has_given_up = False
                continue
        moves = ["publish"] * (published < len(batches)) + ["finish"] * bool(running)
        assert moves or is_complete, "deadlock"
        if (move := rng.choice(moves or [None])) == "publish":
            published += 1
            start(ledger.admit(published))
        elif move and rng.random() < keep_rate:
            finished.append(running.pop(rng.randrange(len(running))))
            ledger.finish(finished[-1])
        elif move:
            filtered.append(running.pop(rng.randrange(len(running))))
            has_given_up |= rng.random() < 0.02
            start(ledger.discard(filtered[-1], replace=not has_given_up))
    assert sorted(sum(batches, filtered)) == [*range(ledger.state.admitted)]


def test_with_a_filter_batches_are_full_the_bound_holds_and_every_group_is_accounted_for():
    for seed in range(1500):
        simulate_with_a_filter(seed)


@pytest.mark.parametrize("max_lag", [0, 2, 8])
@pytest.mark.parametrize("keep_rate", [0.3, 0.7])
def test_overbooking_saves_rounds_and_adds_little_though_refused_groups_end_first(
    max_lag, keep_rate
):
    rng, ledger = random.Random(0), Ledger(steps=40, slots_per_step=32, max_lag=max_lag)
    ends, now, sizes = [], 0.0, []

    def start(leases):
        for lease in leases:
            is_kept = rng.random() < keep_rate
            heapq.heappush(
                ends, (now + rng.uniform(1, 2) * (1 + 2 * is_kept), lease.group_id, is_kept)
            )

    for version in range(40):
        start(ledger.admit(version))
        while not ledger.completes(ledger.eligible_count()):
            now, group_id, is_kept = heapq.heappop(ends)
            ledger.finish(group_id) if is_kept else start(ledger.discard(group_id))
        ledger.fill_slots(batch := ledger.eligible())
        ledger.train()
        sizes.append(len(batch))
    assert min(sizes) == 32 and sum(sizes) < 1.15 * 32 * 40 and max(sizes) < 3 * 32
    assert now < 40 * 6 * 1.6  # a kept group takes up to 6
