"""Play a few steps on a simulated clock. The controller's own ledger admits and batches groups.

A large batch is played as a slice of itself, on the same slice of its GPUs. The engines count as
one evenly loaded pool.
"""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from offbeat.launch.control.group_store import admission_lag
from offbeat.launch.control.sampling import smallest_part
from offbeat.planning.costs import EngineCosts, LearnerCosts, PlannedJob, Slowness, sync_s
from offbeat.trainer.objective.traits import ignores_flat_groups
from offbeat.weight_sync.ledger import Lease, Ledger

_EPISODES = 512  # in a simulated step
_STEPS, _MOST_LAG = 6, 8
_TICKS = 32  # in a mean answer. Episodes end only at those, which makes for few events
_MOST_FILTERED = 0.9
_INSTANT_S = 1e-9


@dataclass(frozen=True)
class StepTimes:
    """A step's length and each part's busy time, as means after the pipeline has filled."""

    step_s: float
    learner_s: float
    engines_s: float  # with requests, and not paused
    sync_s: float


def simulate(setup: PlannedJob, slowness: Slowness) -> StepTimes:
    return _SimulatedRun(setup, slowness).play()


class _Engines:
    """All engines as one pool. Episodes gain a token at a time, so one count is their clock."""

    def __init__(self, setup: PlannedJob, slowness: float, scale: float) -> None:
        self._costs, self._work = EngineCosts(setup, slowness), setup.workload
        self._per_engine = scale / ((setup.config.engine.count or 1) - setup.config.spare_engines)
        self._room = max(1, round(self._costs.most_requests / self._per_engine))
        self._waiting: deque[tuple[int, int, bool]] = deque()
        self._running: list[tuple[float, float, int]] = []  # its end, its start and its group
        self._tokens = self._starts = self._prefill_s = 0.0
        self._tick = max(1, self._work.answer_tokens // _TICKS)

    def add(self, group_id: int, lengths: list[int]) -> None:
        self._waiting += [(group_id, length, place == 0) for place, length in enumerate(lengths)]
        self._fill()

    def retract(self) -> None:
        """Prefill all running episodes again, since new weights void the cache."""
        self._prefill(self._tokens * len(self._running) - self._starts)

    def until_next_s(self) -> float:
        if not self._running:
            return math.inf
        return self._prefill_s + (self._running[0][0] - self._tokens) * self._decode_s()

    def work(self, seconds: float) -> list[int]:
        """Sample for so long, and give the group of each episode that ends."""
        self._tokens += max(0, seconds - self._prefill_s) / self._decode_s()
        self._prefill_s, ended = max(0, self._prefill_s - seconds), []
        while self._running and self._running[0][0] <= self._tokens + 1e-6:
            _, start, group_id = heapq.heappop(self._running)
            self._starts -= start
            ended.append(group_id)
        self._fill()
        return ended

    def _decode_s(self) -> float:
        count, midway = len(self._running), (self._tokens + self._running[0][0]) / 2
        context = self._work.prompt_tokens + midway - self._starts / count
        return self._costs.decode_s(max(1, count * self._per_engine), context)

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._room:
            group_id, length, is_first = self._waiting.popleft()
            end = max(self._tokens, round((self._tokens + length) / self._tick) * self._tick)
            heapq.heappush(self._running, (end, self._tokens, group_id))
            self._starts += self._tokens
            self._prefill(is_first * (self._work.prompt_tokens - self._work.common_tokens))

    def _prefill(self, tokens: float) -> None:
        self._prefill_s += tokens * self._per_engine * self._costs.prefill_token_s


class _SimulatedRun:
    """The learner, the engines and the sync of one run, advanced from event to event."""

    def __init__(self, setup: PlannedJob, slowness: Slowness) -> None:
        config, self._work = setup.config, setup.workload
        batch, samples = config.train.prompts_per_step, config.rollout.samples_per_prompt
        self._config, self._slots = config, min(batch, max(4, _EPISODES // samples))
        self._scale = batch / self._slots
        self._lag = min(admission_lag(config.staleness, config.method.filter), _MOST_LAG)
        part = smallest_part(config.train, config.method, setup.dp, not config.engine.colocate)
        self._part = math.ceil(part / self._scale - 1e-9)
        waits = config.staleness.overdue == "wait"
        self._ledger = Ledger(1 << 30, self._slots, self._lag, waits=waits)
        self._learner = LearnerCosts(setup, slowness.learner)
        self._engines = _Engines(setup, slowness.engines, self._scale)
        self._sync_s = sync_s(setup) * slowness.sync
        self._shares_device = setup.shares_gpus or setup.hardware.device == "cpu"
        is_collective = setup.transport.is_collective and not config.lora.rank
        needs_all_ranks = is_collective and not self._shares_device and setup.learner_gpus > 1
        self._sync_blocks = config.engine.colocate or needs_all_ranks
        self._random = random.Random(0)
        self._unfinished: dict[int, int] = {}  # by group, its episodes
        self._scoring: deque[tuple[float, int]] = deque()  # groups, with when they finish
        self._left_s = {"learner": 0.0, "sync": 0.0}
        self._spent_s = dict.fromkeys(("step", "learner", "engines", "sync"), 0.0)
        self._now, self._version, self._can_train = 0.0, 0, False

    def play(self) -> StepTimes:
        warm_up, steps = 2 * self._lag + 1, _STEPS + self._lag
        for step in range(1, warm_up + steps + 1):
            self._step(step)
            if step == warm_up:
                self._spent_s = dict.fromkeys(self._spent_s, 0.0)
        return StepTimes(*(seconds / steps for seconds in self._spent_s.values()))

    def _step(self, step: int) -> None:
        """Play one step, in the order of launch/loop.py."""
        ledger, is_complete = self._ledger, False
        self._version, self._left_s["sync"] = step - 1, self._sync_s
        self._until(lambda: not (self._sync_blocks and self._left_s["sync"]))
        while not is_complete:
            self._review()
            self._until(lambda: self._can_train)
            group_ids = ledger.eligible()
            is_complete = ledger.completes(len(group_ids))
            ledger.fill_slots(group_ids)
            self._learn(self._accumulate_s(group_ids))
        ledger.train()
        self._until(lambda: not self._left_s["sync"])
        self._learn(self._learner.optimizer_s())

    def _accumulate_s(self, group_ids: list[int]) -> float:
        skips = self._config.train.skip_flat_groups and ignores_flat_groups(self._config.method)
        sampled = sum(sum(self._lengths(id)) for id in group_ids) / max(1, len(group_ids))
        seconds = self._learner.accumulate_s(len(group_ids) * self._scale, sampled)
        return seconds * (1 - self._work.flat_share * skips)

    def _lengths(self, group_id: int) -> list[int]:
        return self._work.groups[group_id % len(self._work.groups)]

    def _learn(self, seconds: float) -> None:
        self._left_s["learner"] = seconds
        self._until(lambda: not self._left_s["learner"])

    def _review(self) -> None:
        count = self._ledger.eligible_count()
        self._can_train = self._ledger.completes(count) or self._slots > self._part <= count

    def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._advance()

    def _advance(self) -> None:
        """Move the clock to the next event."""
        left_s = {name: seconds for name, seconds in self._left_s.items() if seconds}
        is_paused = "sync" in left_s and not self._config.lora.rank
        if not is_paused and (engines_s := self._engines.until_next_s()) < math.inf:
            left_s["engines"] = engines_s
        stretch = max(1, len(left_s)) if self._shares_device else 1
        scored_s = self._scoring[0][0] - self._now if self._scoring else math.inf
        seconds = min([scored_s, *(own * stretch for own in left_s.values())])
        assert seconds < math.inf, "the ledger never deadlocks"
        self._now += seconds
        for name in ("step", *left_s):
            self._spent_s[name] += seconds
        for name in left_s.keys() & self._left_s:
            after_s = left_s[name] - seconds / stretch
            self._left_s[name] = after_s if after_s > _INSTANT_S else 0.0
        for group_id in self._engines.work(seconds / stretch) if "engines" in left_s else ():
            self._unfinished[group_id] -= 1
            if not self._unfinished[group_id]:
                self._scoring.append((self._now + self._work.tool_s, group_id))
        if "sync" in left_s and not self._left_s["sync"]:
            if is_paused and self._config.sync.pause == "retract":
                self._engines.retract()
            self._start(self._ledger.admit(self._version))
        while self._scoring and self._scoring[0][0] <= self._now + _INSTANT_S:
            self._finish(self._scoring.popleft()[1])

    def _start(self, leases: list[Lease]) -> None:
        for lease in leases:
            lengths = self._lengths(lease.group_id)
            self._unfinished[lease.group_id] = len(lengths)
            self._engines.add(lease.group_id, lengths)

    def _finish(self, group_id: int) -> None:
        if self._random.random() < min(self._work.filtered_share, _MOST_FILTERED):
            self._start(self._ledger.discard(group_id))
        else:
            self._ledger.finish(group_id)
        self._review()
