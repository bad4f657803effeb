"""Hand groups to actors and engines, and stop the run if too many episodes fail."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from offbeat.configs.errors import RunError
from offbeat.configs.schema import Config
from offbeat.launch.control.batch import HeldGroup
from offbeat.launch.fleet.fleet import Fleet
from offbeat.launch.fleet.members import LiveActor, LiveEngine
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.storage.trace import Trace
from offbeat.rollout.actor import GroupJob
from offbeat.rollout.engines.pool import EnginePool
from offbeat.rollout.records import GroupSummary
from offbeat.runtime.process_handle import Lost
from offbeat.runtime.supervisor import Changes

_FEWEST_EPISODES = 64  # a rate over fewer says little


class FailureWatch:
    """Judges the failure rate of recent episodes, in the order in which they started.

    Failures often return at once, so in the order of finishing they would seem to be the rule.
    """

    def __init__(self, config: Config) -> None:
        batch = config.train.prompts_per_step * config.rollout.samples_per_prompt
        self._limit = config.rollout.max_failure_rate
        self._enough = min(_FEWEST_EPISODES, batch * config.train.steps)
        self._recent: deque[bool] = deque(maxlen=max(batch, 2 * _FEWEST_EPISODES))
        self._failed = 0
        self._early: dict[int, GroupSummary] = {}
        self._judged = 0
        self.first_failure: str | None = None

    def add(self, number: int, summary: GroupSummary) -> None:
        """Groups are numbered from 0 as they start."""
        self._early[number] = summary
        while self._judged in self._early:
            self._judge(self._early.pop(self._judged))
            self._judged += 1

    def _judge(self, summary: GroupSummary) -> None:
        if summary.failures and self.first_failure is None:
            self.first_failure = summary.failures[0]
        for failed in [False] * len(summary.episodes) + [True] * len(summary.failures):
            if len(self._recent) == self._recent.maxlen:
                self._failed -= self._recent[0]
            self._recent.append(failed)
            self._failed += failed
        seen = len(self._recent)
        if seen >= self._enough and self._failed > self._limit * seen:
            raise RunError(
                f"{self._failed} of the last {seen} episodes failed, above "
                f"rollout.max_failure_rate={self._limit:g}. "
                f"The first failure was at {self.first_failure}"
            )


class Actors:
    def __init__(
        self, config: Config, fleet: Fleet, engines: list[LiveEngine], trace: Trace
    ) -> None:
        """`engines` is one of the fleet's lists."""
        self._fleet, self._engines, self._trace = fleet, engines, trace
        self._version: int | None = None  # that the engines serve; None during a sync
        self._gate = Changes()
        self._numbers = itertools.count()
        self._failures = FailureWatch(config)
        self._pool: EnginePool[LiveEngine] = EnginePool(config.engine.max_episodes)
        self._salts = config.sync.pause == "in_place"
        self._on_sglang = config.engine.kind == "sglang"
        fleet.on_change(self._refresh)

    @contextlib.contextmanager
    def switching_to(self, version: int) -> Iterator[None]:
        """No group starts during a sync, so none meets new weights with an old cache salt."""
        self._version = None
        yield
        self._version = version
        self._refresh()

    async def run_group(self, job: GroupJob) -> HeldGroup:
        """If its actor or engine is lost, the whole group starts again."""
        for attempt in itertools.count():
            async with self._pool.reserve(job.samples, first=attempt > 0) as engine:
                await self._gate.until(lambda: self._version is not None and self._fleet.actors)
                actor = min(self._fleet.actors, key=lambda actor: actor.episodes)
                with contextlib.suppress(Lost), engine.running_group() as adapter:
                    summary = await self._run_on(actor, engine, replace(job, adapter=adapter))
                    return HeldGroup(actor, replace(summary, retries=summary.retries + attempt))
        raise AssertionError

    async def _run_on(self, actor: LiveActor, engine: LiveEngine, job: GroupJob) -> GroupSummary:
        job = replace(
            job,
            cache_salt=str(self._version) if self._salts else None,
            seed=None if self._on_sglang else job.seed,  # a server has one seed of its own
            prefill_first=self._on_sglang,
        )
        number, judged = next(self._numbers), GroupSummary(job.group_id, job.task.task_id, [])
        actor.episodes += job.samples
        kind, start = "group" if job.trains else "evaluation", time.monotonic()
        try:
            async with engine.answerable():
                summary = await actor.call(ActorService.run_group, job, engine.client.endpoint)
                if summary.blames_engine:  # a dying engine refuses requests before it is gone
                    await engine.client.server_info()
            judged = summary
            return summary
        finally:
            actor.episodes -= job.samples
            details = {"group": job.group_id, "engine": engine.handle.name}
            self._trace.overlapping(actor.handle.name, kind, start, time.monotonic(), **details)
            self._failures.add(number, judged)

    def _refresh(self) -> None:
        self._pool.use(engine for engine in self._engines if engine.syncs)
        self._gate.notify()
