"""Batches from live rollouts. This joins the ledger's decisions to actors and engines."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from offbeat.configs.schema import Config
from offbeat.launch.control.actors import Actors
from offbeat.launch.control.batch import Batch, HeldGroup
from offbeat.launch.control.evaluation import Evaluation, Evaluator
from offbeat.launch.control.metrics import Stopwatch
from offbeat.launch.control.sync import WeightSync
from offbeat.rollout.actor import GroupJob
from offbeat.rollout.data.tasks import Task
from offbeat.rollout.engines.client import Sampling
from offbeat.weight_sync.ledger import Ledger

Background = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Rollouts:
    def __init__(
        self,
        config: Config,
        tasks: Iterator[Task],
        actors: Actors,
        sync: WeightSync,
        evaluator: Evaluator,
        on_evaluation: Callable[[Evaluation], None],
        background: Background,
    ) -> None:
        self._config, self._tasks, self._actors, self._sync = config, tasks, actors, sync
        self._evaluator, self._on_evaluation, self._background = (
            evaluator,
            on_evaluation,
            background,
        )
        train = config.train
        self._ledger = Ledger(train.steps, train.prompts_per_step, config.staleness.max_lag)
        self._finished: dict[int, HeldGroup] = {}
        self._progress = asyncio.Event()
        self._evaluation: asyncio.Task[None] | None = None

    async def publish(self, version: int, clock: Stopwatch) -> None:
        """Give the engines this version, and start the groups that it admits."""
        with clock.time("eval"):
            await self.finish()
        with clock.time("sync"), self._actors.switching_to(version):
            await self._sync.publish(version)
        if self._evaluator.is_due(version):
            self._evaluation = self._background(self._evaluate(version))
            if version == 0:  # so that a broken reward shows before any training
                await self.finish()
        for lease in self._ledger.admit(version):
            self._background(self._sample(lease.group_id, next(self._tasks)))

    async def next_batch(self, step: int) -> Batch:
        while (group_ids := self._ledger.take_batch()) is None:
            self._progress.clear()
            await self._progress.wait()
        return Batch(step, [self._finished.pop(group_id) for group_id in group_ids])

    async def finish(self) -> None:
        if self._evaluation:
            await self._evaluation

    async def _sample(self, group_id: int, task: Task) -> None:
        rollout = self._config.rollout
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_p)
        seed = f"{self._config.train.seed}/{group_id}"
        job = GroupJob(group_id, task, rollout.samples_per_prompt, sampling, seed)
        self._finished[group_id] = await self._actors.run_group(job, hold=True)
        self._ledger.finish(group_id)
        self._progress.set()

    async def _evaluate(self, version: int) -> None:
        for evaluation in await self._evaluator.run(version):
            self._on_evaluation(evaluation)
