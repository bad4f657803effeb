"""The lag bound, over thousands of random schedules."""

import itertools
import random

import pytest

from offbeat.weight_sync.ledger import Lease, Ledger


def take_batch(ledger):
    if batch := ledger.next_batch():
        ledger.train(batch)
    return batch


def simulate(seed):
    """Groups finish, batches train and versions reach the engines, in a random order."""
    rng = random.Random(seed)
    steps, seats, max_lag = rng.randint(1, 12), rng.randint(1, 4), rng.choice([0, 0, 1, 2, 4, 20])
    ledger = Ledger(steps, seats, max_lag)
    sampled_with, running, finished, batches = {}, [], set(), []
    published, slow, accidents = -1, set(), rng.choice([0, 0.1])
    while len(batches) < steps:
        if finished and rng.random() < accidents:  # an actor dies with a group
            lost = rng.choice(sorted(finished))
            finished.remove(lost)
            running.append(lost)
            ledger.reopen(lost)
        if rng.random() < accidents:  # the run resumes from a checkpoint of this moment
            ledger = Ledger(steps, seats, max_lag, ledger.state)
            for group_id in finished:
                ledger.finish(group_id)
        moves = ["publish"] * (published < len(batches)) + ["finish"] * bool(running)
        can_train = published == len(batches)  # the loop syncs between steps
        if can_train and (not moves or rng.random() < 0.6):
            batch = take_batch(ledger)
            if batch is not None:
                assert set(batch) <= finished
                finished -= set(batch)
                batches.append(batch)
                continue
            assert moves, "deadlock: nothing runs, and there is no batch"
            deadlines = {id: min(v + 1 + max_lag, steps) for id, v in sampled_with.items()}
            assert not any_safe_batch(finished, running, deadlines, len(batches) + 1, seats)
        if rng.choice(moves) == "publish":
            published += 1
            for lease in ledger.admit(published):
                sampled_with[lease.group_id] = published
                running.append(lease.group_id)
                if rng.random() < 0.2:
                    slow.add(lease.group_id)
        else:
            # Slow groups end only when nothing else can.
            group_id = rng.choice([id for id in running if id not in slow] or running)
            running.remove(group_id)
            finished.add(group_id)
            ledger.finish(group_id)
    return batches, sampled_with, (steps, seats, max_lag)


def any_safe_batch(finished, running, deadlines, step, seats):
    """By brute force: could some batch train now, and all other groups still be on time?"""
    for batch in itertools.islice(itertools.combinations(sorted(finished), seats), 200):
        rest = sorted(deadlines[id] for id in [*finished, *running] if id not in batch)
        if all(step + 1 + place // seats <= due for place, due in enumerate(rest)):
            return True
    return False


@pytest.mark.parametrize("block", range(5))
def test_bound_holds_nothing_is_dropped_and_nothing_waits_needlessly(block):
    for seed in range(block * 1000, (block + 1) * 1000):
        batches, sampled_with, (steps, seats, max_lag) = simulate(seed)
        assert [len(batch) for batch in batches] == [seats] * steps
        assert sorted(id for batch in batches for id in batch) == sorted(sampled_with)
        for step, batch in enumerate(batches, 1):
            assert all(0 <= step - 1 - sampled_with[id] <= max_lag for id in batch), seed


def test_a_slow_group_is_overtaken_until_its_last_step():
    ledger = Ledger(steps=10, seats_per_step=1, max_lag=2)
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


def test_seats_end_with_the_run():
    ledger = Ledger(steps=2, seats_per_step=3, max_lag=4)
    assert [lease.last_step for lease in ledger.admit(0)] == [2] * 6
    assert ledger.admit(1) == []
