"""Hand groups to actors and engines, and stop the run if too many episodes fail."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from offbeat.configs.errors import RunError
from offbeat.configs.schema import Config
from offbeat.launch.control.batch import HeldGroup
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.rpc import Peer
from offbeat.rollout.actor import GroupJob
from offbeat.rollout.engines.client import EngineClient
from offbeat.rollout.engines.pool import EnginePool
from offbeat.rollout.records import GroupSummary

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
    def __init__(self, config: Config, peers: list[Peer], engines: list[EngineClient]) -> None:
        self._version = 0  # of the weights that every engine holds
        self._dispatching = asyncio.Event()
        self._numbers = itertools.count()
        self._failures = FailureWatch(config)
        self._peers, self._engines = peers, engines
        self._loads = [0] * len(peers)
        self._pool = EnginePool(len(engines), config.engine.max_episodes)
        self._salts = config.sync.pause == "in_place"
        self._on_sglang = config.engine.kind == "sglang"

    @staticmethod
    async def start(peers: list[Peer], config: Config, model_dir: str) -> None:
        await asyncio.gather(*(peer.call(ActorService.start, config, model_dir) for peer in peers))

    @contextlib.contextmanager
    def switching_to(self, version: int) -> Iterator[None]:
        """No group starts during a sync, so none meets new weights with an old cache salt."""
        self._dispatching.clear()
        yield
        self._version = version
        self._dispatching.set()

    async def run_group(self, job: GroupJob, hold: bool) -> HeldGroup:
        async with self._pool.seat(job.samples) as engine:
            await self._dispatching.wait()
            number = next(self._numbers)
            job = replace(
                job,
                cache_salt=str(self._version) if self._salts else None,
                seed=None if self._on_sglang else job.seed,  # a server has one seed of its own
                prefill_first=self._on_sglang,
            )
            actor = self._loads.index(min(self._loads))
            self._loads[actor] += job.samples
            endpoint = self._engines[engine].endpoint
            summary = await self._peers[actor].call(ActorService.run_group, job, endpoint, hold)
            self._loads[actor] -= job.samples
        self._failures.add(number, summary)
        return HeldGroup(self._peers[actor], summary)
