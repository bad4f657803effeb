"""Batches from live rollouts. This joins the ledger's decisions to actors and engines."""

import asyncio
import contextlib
import copy
import dataclasses
import math
import statistics
import time
from collections.abc import Iterable

from msgspec.structs import replace

from offbeat.configs.schema import Config
from offbeat.configs.sections.method import SURVEYED_BASELINES
from offbeat.launch.control.batch import AllGroupsFiltered, Batch, HeldGroup, by_actor
from offbeat.launch.control.delivery import Delivery
from offbeat.launch.control.group_store import GroupStore, admission_lag
from offbeat.launch.control.metrics import Metrics
from offbeat.launch.control.publisher import Publisher
from offbeat.launch.control.running import RunningGroups
from offbeat.launch.fleet.fleet import Fleet
from offbeat.launch.fleet.members import LiveActor
from offbeat.launch.monitor.timeline import Timeline
from offbeat.launch.placement.engine_limits import replayed_routing
from offbeat.launch.preflight import Job
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.storage.checkpoints import Checkpoint, Progress
from offbeat.launch.storage.status import Backlog
from offbeat.rollout.actor import GroupJob
from offbeat.rollout.data.order import training_order
from offbeat.rollout.engines.client import Sampling
from offbeat.rollout.records import GroupSummary
from offbeat.rollout.selection.predicted_flat import TaskChoice
from offbeat.rollout.selection.prompt_pool import PromptPool
from offbeat.runtime.process_handle import Lost
from offbeat.runtime.supervisor import Background
from offbeat.trainer.objective.shaping import is_filtered
from offbeat.trainer.objective.traits import has_batch_statistics
from offbeat.weight_sync.lag_controller import LagController
from offbeat.weight_sync.ledger import Lease, Ledger, LedgerState

_MOST_EARLY_PARTS = 8  # each fills and drains the pipeline once more
_FEWEST_GROUPS = 2  # of a part, for each replica, since each pass has a fixed cost
_REPORT_TIMEOUT_S = 1  # a frozen actor must not hold up a step that doesn't need it


def smallest_part(config: Config, replicas: int) -> int:
    """The fewest groups that the learner starts on before their batch is whole."""
    train, method = config.train, config.method
    if has_batch_statistics(method) or method.has_critic or method.filter.replay:
        return train.prompts_per_step
    # Minibatches are dealt from the whole batch, and colocated engines need the GPUs until then.
    if not train.start_early or train.minibatches > 1 or config.engine.colocate:
        return train.prompts_per_step
    return max(_FEWEST_GROUPS * replicas, math.ceil(train.prompts_per_step / _MOST_EARLY_PARTS))


class Rollouts:
    def __init__(
        self,
        job: Job,
        fleet: Fleet,
        publisher: Publisher,
        delivery: Delivery,
        timeline: Timeline,
        background: Background,
    ) -> None:
        assert job.dataset
        config = self._config = job.config
        self._fleet, self._publisher, self._delivery = fleet, publisher, delivery
        self._timeline, self._background = timeline, background
        self._task_at = training_order(job.dataset.train, config.data, config.train.seed)
        self._routing = replayed_routing(config, job.architecture)
        self._batch_size = config.train.prompts_per_step
        self._smallest_part = smallest_part(config, job.placement.dp)
        self._ledger = self._new_ledger(LedgerState())
        self._lag_controller = LagController(
            admission_lag(config), config.staleness.max_kl or math.inf
        )
        self._finished: dict[int, HeldGroup] = {}
        self._running = RunningGroups(self._batch_size)
        self._seated: list[HeldGroup] = []  # actors hold them until the batch is whole
        self._filtered: list[GroupSummary] = []  # since the last step
        self._store, self._tasks = GroupStore(config), len(job.dataset.train)
        is_surveyed = config.method.advantage.baseline in SURVEYED_BASELINES
        self._pool = PromptPool(config) if is_surveyed else None
        is_choosing = config.method.filter.predicted_flat
        self._choice = TaskChoice(config, self._task_at) if is_choosing else None
        self._survey: asyncio.Task[None] | None = None
        self._measuring: asyncio.Task[None] | None = None
        self._prefetching: asyncio.Task[None] | None = None
        fleet.on_change(self._reopen_lost)

    async def restore(self, checkpoint: Checkpoint) -> None:
        """Finished groups go back to actors, and the others are handed out again."""
        progress = checkpoint.progress()
        self._ledger = self._new_ledger(progress.ledger)
        self._filtered = progress.filtered
        if progress.prompts:
            self._pool = PromptPool(self._config, progress.prompts)
        if progress.choice:
            self._choice = TaskChoice(self._config, self._task_at, progress.choice)
        for index, name in enumerate(progress.group_files):
            actor = self._fleet.actors[index % len(self._fleet.actors)]
            for summary in await actor.call(ActorService.restore, str(checkpoint.path / name)):
                if summary.group_id in progress.stored:
                    self._store.groups.append(HeldGroup(actor, summary))
                else:
                    self._finish(HeldGroup(actor, summary))
        self._start(
            lease for lease in progress.ledger.leases if lease.group_id not in self._finished
        )

    async def publish(self, version: int) -> None:
        if self._pool and not self._pool.state.prompts:
            self._survey = self._background(self._pool.survey(self._tasks, self._rewards_at))
        await self._publisher.start(version, lambda: self._start(self._ledger.admit(version)))

    async def next_part(self, step: int) -> Batch:
        with self._timeline.phase("wait"):
            await self._end_prefetching()
            while not (delivered := await self._try_to_deliver(step)):
                pass
        group_ids, part = delivered
        self._ledger.seat(group_ids)
        self._seated += [self._finished.pop(group_id) for group_id in group_ids]
        if part.is_complete:
            part = self._close_step(part)
        self._prefetching = self._background(self._prefetch())
        return part

    def _close_step(self, part: Batch) -> Batch:
        """Gives the step's last part with the counts of the whole step."""
        self._ledger.train()
        for group in self._seated:
            self._learn(group)
        self._background(self._delivery.release(self._store.renew(self._seated, part.step)))
        skipped = self._choice.take_skipped() if self._choice else 0
        part = dataclasses.replace(part, filtered=part.filtered + self._filtered, skipped=skipped)
        self._seated, self._filtered = [], []
        self._measuring = self._background(self._measure_engines())
        return part

    async def settle(self) -> None:
        await self._publisher.settle()
        if self._measuring:
            await self._measuring

    def observe(self, line: Metrics) -> None:
        lag, kl = line["lag/max"], line["mismatch/kl"]
        if self._config.staleness.max_kl and lag is not None and kl is not None:
            self._ledger.lag = self._lag_controller.next_lag(self._ledger.lag, int(lag), kl)

    async def finish(self) -> None:
        await self._publisher.finish()

    def backlog(self) -> Backlog:
        return self._running.backlog(self._ledger.free_seats, len(self._finished))

    async def save(self, draft: Checkpoint) -> Progress:
        """The groups of an actor that is lost meanwhile count as unfinished."""
        files = []

        async def save_from(actor: LiveActor, groups: list[HeldGroup]) -> None:
            path = draft.path / f"{actor.handle.name}.msgpack"
            with contextlib.suppress(Lost):
                await actor.call(ActorService.save, [g.group_id for g in groups], str(path))
                files.append(path.name)

        held = by_actor([*self._seated, *self._finished.values(), *self._store.groups])
        await asyncio.gather(*(save_from(actor, groups) for actor, groups in held.items()))
        return Progress(
            self._ledger.state,
            sorted(files),
            prompts=copy.deepcopy(self._pool.state) if self._pool else None,
            stored=[group.group_id for group in self._store.groups],
            filtered=[*self._filtered],
            choice=copy.deepcopy(self._choice.state) if self._choice else None,
        )

    async def _try_to_deliver(self, step: int) -> tuple[list[int], Batch] | None:
        """The groups that take seats, and the part that trains for them."""
        ledger = self._ledger

        def is_exhausted() -> bool:
            return self._has_sampled_enough() and ledger.is_short

        before_s = self._running.straggling_s()
        await self._publisher.until(lambda: self._can_train() or is_exhausted())
        self._timeline.straggling_s += self._running.straggling_s() - before_s
        if is_exhausted():
            ledger.settle_for_fewer()
            return None
        group_ids = ledger.seatable()
        fresh, is_complete = (
            [self._finished[id] for id in group_ids],
            ledger.completes(len(group_ids)),
        )
        if is_complete and not (fresh or self._seated):
            raise self._starved(step)
        groups = self._store.substitute(fresh, step)
        replaced = [old.summary for old, new in zip(fresh, groups, strict=True) if old is not new]
        part = Batch(step, groups, is_complete, ledger.lag, filtered=replaced, reused=len(replaced))
        delivered = await self._delivery.deliver(part)
        return (group_ids, delivered) if delivered else None

    def _can_train(self) -> bool:
        """Colocated engines sleep through an update, and never return to the version before."""
        if self._config.engine.colocate and self._publisher.is_evaluating:
            return False
        return self._has_part()

    def _has_part(self, beyond: int = 0) -> bool:
        """Whether the seatable groups complete the step, or make a part beyond so many."""
        count, can_split = self._ledger.seatable_count(), self._smallest_part < self._batch_size
        return self._ledger.completes(count) or (
            can_split and count - beyond >= self._smallest_part
        )

    async def _prefetch(self) -> None:
        """While the learner computes, send it the groups that would take the next seats.

        They take none yet, so the ledger, the record and a checkpoint know nothing of this. They go
        a part at a time, since groups that are dealt one by one would load the replicas unevenly.
        """
        ledger, sent = self._ledger, 0
        while self._prefetching:
            if ledger.seatable_count() > sent and self._has_part(beyond=sent):
                fresh, step = [self._finished[id] for id in ledger.seatable()], ledger.next_step
                sent = len(fresh)
                await self._delivery.prefetch(Batch(step, self._store.substitute(fresh, step)))
            else:
                await self._fleet.changes.next()

    async def _end_prefetching(self) -> None:
        """A transfer that is under way goes on to its end, since the next part needs it."""
        task, self._prefetching = self._prefetching, None
        if task:
            self._fleet.changes.notify()
            await task

    def _has_sampled_enough(self) -> bool:
        """For one step."""
        return len(self._filtered) >= self._config.method.filter.max_batches * self._batch_size

    def _starved(self, step: int) -> AllGroupsFiltered:
        rewards = [episode.reward for group in self._filtered for episode in group.episodes]
        return AllGroupsFiltered(
            f"method.filter refused all {len(self._filtered)} groups that were sampled for step "
            f"{step}, whose mean reward is {statistics.fmean(rewards):.3g}. The tasks may be too "
            "easy or too hard by now. To go on trying, raise method.filter.max_batches and resume."
        )

    async def _measure_engines(self) -> None:
        async def ask(actor: LiveActor) -> None:
            with contextlib.suppress(Lost, TimeoutError):
                async with asyncio.timeout(_REPORT_TIMEOUT_S):
                    self._timeline.had_requests(await actor.call(ActorService.request_spans))

        end = time.monotonic()
        await asyncio.gather(*map(ask, self._fleet.actors))
        self._timeline.measure_engines([engine.handle.name for engine in self._fleet.engines], end)

    def _new_ledger(self, state: LedgerState) -> Ledger:
        train, staleness = self._config.train, self._config.staleness
        waits = staleness.overdue == "wait"
        return Ledger(
            train.steps, train.prompts_per_step, admission_lag(self._config), state, waits
        )

    def _start(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            self._background(self._sample(lease.group_id))

    async def _sample(self, group_id: int) -> None:
        position, baseline = group_id, None
        if self._pool:
            if self._survey:
                await asyncio.shield(self._survey)
            prompt = self._pool.assign(group_id)
            position, baseline = prompt.position, prompt.baseline
        elif self._choice:
            position = await self._choice.assign(group_id)
        job = self._job(group_id, position, self._config.rollout.samples_per_prompt)
        job = replace(
            job, routing=self._routing, trains=True, baseline=baseline, teacher=self._fleet.teacher
        )
        actors = self._publisher.actors
        with self._running.group(group_id, job.task.task_id):
            while (group := await actors.run_group(job)).actor.handle.cause:
                pass
        if not is_filtered(group.summary, self._config.method.filter):
            return self._finish(group)
        self._filtered.append(group.summary)
        self._learn(group)
        self._start(self._ledger.discard(group_id, replace=not self._has_sampled_enough()))
        self._fleet.changes.notify()
        await self._delivery.release([group])

    async def _rewards_at(self, position: int) -> list[float]:
        job = self._job(-1 - position, position, self._config.method.advantage.survey_samples)
        group = await self._publisher.actors.run_group(job)
        return [episode.reward for episode in group.summary.episodes]

    def _job(self, group_id: int, position: int, samples: int) -> GroupJob:
        rollout, seed = self._config.rollout, f"{self._config.train.seed}/{group_id}"
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_p)
        return GroupJob(group_id, self._task_at(position), samples, sampling, seed)

    def _learn(self, group: HeldGroup) -> None:
        if self._pool:
            self._pool.learn(group.group_id, [e.reward for e in group.summary.episodes])
        elif self._choice:
            self._choice.learn(group.summary)

    def _finish(self, group: HeldGroup) -> None:
        self._finished[group.group_id] = group
        self._ledger.finish(group.group_id)
        self._fleet.changes.notify()

    def _reopen_lost(self) -> None:
        for group_id in [id for id, group in self._finished.items() if group.actor.handle.cause]:
            del self._finished[group_id]
            self._ledger.reopen(group_id)
            self._background(self._sample(group_id))
