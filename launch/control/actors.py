"""Hand groups to actors and engines, and stop the run if too many episodes fail."""

import asyncio
from collections import deque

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

_FEWEST_EPISODES = 32  # a rate over fewer says little


class FailureWatch:
    """Judges the failure rate over about the last batch of episodes."""

    def __init__(self, config: Config) -> None:
        batch = config.train.prompts_per_step * config.rollout.samples_per_prompt
        self._limit = config.rollout.max_failure_rate
        self._enough = min(_FEWEST_EPISODES, batch * config.train.steps)
        self._recent: deque[bool] = deque(maxlen=max(batch, 2 * _FEWEST_EPISODES))
        self._failed = 0
        self.first_failure: str | None = None

    def add(self, summary: GroupSummary) -> None:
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
        self.version = 0  # of the weights that every engine holds
        self.failures = FailureWatch(config)
        self._peers, self._engines = peers, engines
        self._loads = [0] * len(peers)
        self._pool = EnginePool(len(engines), config.engine.max_episodes)
        self._salts = config.sync.pause == "in_place"
        self._seeds = config.engine.kind == "embedded"  # an SGLang server has one seed of its own

    @staticmethod
    async def start(peers: list[Peer], config: Config, model_dir: str) -> None:
        await asyncio.gather(*(peer.call(ActorService.start, config, model_dir) for peer in peers))

    async def run_group(self, job: GroupJob, hold: bool) -> HeldGroup:
        async with self._pool.seat(job.samples) as engine:
            salt = str(self.version) if self._salts else None
            job = replace(job, cache_salt=salt, seed=job.seed if self._seeds else None)
            actor = self._loads.index(min(self._loads))
            self._loads[actor] += job.samples
            endpoint = self._engines[engine].endpoint
            summary = await self._peers[actor].call(ActorService.run_group, job, endpoint, hold)
            self._loads[actor] -= job.samples
        self.failures.add(summary)
        return HeldGroup(self._peers[actor], summary)
