"""Give the engines each version while the learner goes on, and evaluate those that are due."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from offbeat.launch.control.actors import Actors
from offbeat.launch.control.evaluation import Evaluator
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.recorder import Recorder
from offbeat.launch.fleet.fleet import Fleet
from offbeat.launch.fleet.members import LiveEngine
from offbeat.launch.monitor.timeline import Timeline
from offbeat.launch.preflight import Job
from offbeat.runtime.stop import Stop
from offbeat.runtime.supervisor import Background
from offbeat.weight_sync.driver import WeightSync
from offbeat.weight_sync.transports.lora import AdapterSync


@dataclass(eq=False)
class _Serving:
    """Engines that change version together."""

    engines: list[LiveEngine]  # the fleet's own list
    sync: WeightSync | AdapterSync
    actors: Actors
    version: int | None = None  # that they should have


class Publisher:
    def __init__(
        self,
        job: Job,
        fleet: Fleet,
        learners: Learners,
        recorder: Recorder,
        timeline: Timeline,
        stop: Stop,
        background: Background,
    ) -> None:
        def serving(engines: list[LiveEngine]) -> _Serving:
            sync = (
                AdapterSync(job, learners, fleet)
                if job.config.lora.rank
                else WeightSync(job, learners, fleet, deltas=engines is fleet.engines)
            )
            return _Serving(engines, sync, Actors(job.config, fleet, engines, timeline.trace))

        assert job.dataset
        self._fleet, self._recorder, self._timeline = fleet, recorder, timeline
        self._stop, self._background = stop, background
        self._sampling = serving(fleet.engines)
        self._evaluating = (
            serving(fleet.eval_engines) if job.config.eval.engines else self._sampling
        )
        self._sets = [*dict.fromkeys([self._sampling, self._evaluating])]
        self._evaluator = Evaluator(job.config, job.dataset.eval_sets, self._evaluating.actors)
        self._last_version = job.steps
        self._version = 0  # of the learner's weights
        self._is_publishing = False
        self._evaluation: asyncio.Task[None] | None = None
        self.actors = self._sampling.actors

    @property
    def is_evaluating(self) -> bool:
        return self._evaluation is not None

    async def start(self, version: int, on_served: Callable[[], None]) -> None:
        """`on_served` is called once the engines that sample have this version."""
        self._version, self._is_publishing = version, True
        self._background(self._publish(on_served))
        if not self._sampling.sync.overlaps_training:
            await self.settle()

    async def settle(self) -> None:
        await self._fleet.changes.until(lambda: not self._is_publishing)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait, and meanwhile give any new engine the weights. Raises Stopped."""
        while not (self._stop.requested or condition()):
            behind = [] if self._is_publishing else [*filter(self._can_catch_up, self._sets)]
            await (self._sync(behind[0]) if behind else self._fleet.changes.next())
        self._stop.check()

    async def finish(self) -> None:
        await self.settle()
        if self._evaluator.is_due(self._version, self._recorder.last_evaluated):
            await self.until(lambda: not self.is_evaluating)

    async def aclose(self) -> None:
        await asyncio.gather(*(serving.sync.aclose() for serving in self._sets))

    async def _publish(self, on_served: Callable[[], None]) -> None:
        if await self._serve(self._sampling):
            self._fleet.note_step()
            on_served()
            if self._is_evaluation_due() and await self._serve(self._evaluating):
                self._recorder.being_evaluated = self._version
                self._evaluation = self._background(self._evaluate(self._version))
        self._is_publishing = False
        self._fleet.changes.notify()

    async def _serve(self, serving: _Serving) -> bool:
        """False if the run is to stop, or if an evaluation is left to a later version."""
        if serving is self._evaluating and self._evaluation:
            with self._timeline.phase("eval"):
                await self._fleet.changes.until(self._has_evaluation_ended)
        serving.version = self._version
        while not self._stop.requested:
            if self._can_catch_up(serving):
                await self._sync(serving)
            elif serving.engines:
                return True
            elif serving is not self._sampling and self._version < self._last_version:
                break  # a replacement may take minutes to start
            else:
                await self._fleet.changes.next()
        return False

    def _can_catch_up(self, serving: _Serving) -> bool:
        is_current = serving.version == self._version
        return is_current and any(engine.version != self._version for engine in serving.engines)

    async def _sync(self, serving: _Serving) -> None:
        engines = list(serving.engines)
        with (
            self._timeline.phase("sync", version=self._version),
            serving.actors.switching_to(self._version),
        ):
            await serving.sync.publish(self._version, engines)
        if serving is self._sampling:
            self._timeline.sync_bytes = serving.sync.bytes_sent
        for engine in engines:
            if engine.paused_at and engine.version is not None:
                self._timeline.was_paused(engine.handle.name, engine.paused_at)
                engine.paused_at = None

    def _is_evaluation_due(self) -> bool:
        last = self._recorder.last_evaluated
        if not self._has_evaluation_ended():
            last = self._evaluating.version
        return self._evaluator.is_due(self._version, last)

    def _has_evaluation_ended(self) -> bool:
        """The learner has moved on. So if no engine has the version left, it is given up."""
        is_hopeless = all(engine.version is None for engine in self._evaluating.engines)
        if self._evaluation and (is_hopeless or self._stop.requested):
            self._evaluation.cancel()
            self._evaluation = None
        return self._evaluation is None

    async def _evaluate(self, version: int) -> None:
        self._recorder.evaluated(await self._evaluator.run(version))
        self._evaluation = None
        self._fleet.changes.notify()
