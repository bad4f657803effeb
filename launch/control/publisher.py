"""Give the engines each new version of the weights, while the learner goes on."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from offbeat.launch.control.actor_pool import ActorPool
from offbeat.launch.monitor.timeline import Timeline
from offbeat.runtime.stop import Stop
from offbeat.runtime.supervisor import Background, Changes
from offbeat.weight_sync.driver import WeightSync
from offbeat.weight_sync.live_engine import LiveEngine


@dataclass(eq=False)
class EngineSet:
    """Engines that change version together, with their sync and the actors' access to them."""

    engines: list[LiveEngine]  # the fleet's own list, which changes as engines come and go
    sync: WeightSync
    actors: ActorPool
    version: int | None = None  # that they should have
    evaluation: asyncio.Task[None] | None = None  # while it runs, they must keep their version


class Publisher:
    """Schedules the syncs, one at a time, and catches up engines that join between two versions.

    The first of `sets` samples for training. A second one, if there is one, only evaluates.
    """

    def __init__(
        self,
        sets: list[EngineSet],
        changes: Changes,
        timeline: Timeline,
        stop: Stop,
        background: Background,
    ) -> None:
        self._sets, self._changes, self._timeline = sets, changes, timeline
        self._stop, self._background = stop, background
        self.version = 0  # of the learner's weights
        self._is_publishing = False

    async def start(self, version: int, then: Callable[[], Awaitable[None]]) -> None:
        """Start to publish a version. It returns as soon as the learner may compute.

        `then` runs once the sampling engines have the version, and before the weights may change.
        """

        async def publish() -> None:
            if await self.serve(self._sets[0]):
                await then()
            self._is_publishing = False
            self._changes.notify()

        self.version, self._is_publishing = version, True
        self._background(publish())
        if not self._sets[0].sync.overlaps_training:
            await self.wait_idle()

    async def wait_idle(self) -> None:
        await self._changes.until(lambda: not self._is_publishing)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, and meanwhile give any new engine the weights. Raises Stopped."""
        while not (self._stop.requested or condition()):
            behind = [] if self._is_publishing else [*filter(self._can_catch_up, self._sets)]
            await (self._sync(behind[0]) if behind else self._changes.next())
        self._stop.check()

    async def serve(self, target: EngineSet, waits_for_engine: bool = True) -> bool:
        """Bring a set to the learner's version. False if the run stops, or the set is empty."""
        if target.evaluation:
            with self._timeline.phase("eval"):
                await self._changes.until(lambda: self.is_free(target))
        target.version = self.version
        while not self._stop.requested:
            if self._can_catch_up(target):
                await self._sync(target)
            elif target.engines or not waits_for_engine:
                return bool(target.engines)
            else:
                await self._changes.next()
        return False

    def is_free(self, target: EngineSet) -> bool:
        """Whether no evaluation holds the set.

        One whose engines have all lost their version is given up, since the learner has moved on.
        """
        is_hopeless = all(engine.version is None for engine in target.engines)
        if target.evaluation and (is_hopeless or self._stop.requested):
            target.evaluation.cancel()
            target.evaluation = None
        return target.evaluation is None

    def _can_catch_up(self, target: EngineSet) -> bool:
        is_current = target.version == self.version
        return is_current and any(engine.version != self.version for engine in target.engines)

    async def _sync(self, target: EngineSet) -> None:
        engines, version = list(target.engines), self.version
        with self._timeline.phase("sync", version=version), target.actors.switching_to(version):
            await target.sync.publish(version, engines)
        if target is self._sets[0]:
            self._timeline.sync_bytes = target.sync.bytes_sent
        for engine in engines:
            if engine.paused_at and engine.version is not None:
                self._timeline.was_paused(engine.handle.name, engine.paused_at)
                engine.paused_at = None
