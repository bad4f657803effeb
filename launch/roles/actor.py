"""An actor process: it runs groups, and holds them until the learner has trained on them."""

import asyncio
import gzip
from pathlib import Path

from msgspec import Struct

from offbeat.configs.schema import Config
from offbeat.launch.process_setup import import_tokenizers_only
from offbeat.launch.roles.service import Service, main
from offbeat.launch.rpc import remote
from offbeat.rollout import episode_log
from offbeat.rollout.actor import Actor, GroupJob
from offbeat.rollout.data.prompts import Prompter
from offbeat.rollout.engines.client import Endpoint, EngineClient
from offbeat.rollout.records import Group, GroupSummary
from offbeat.rollout.rewards.pool import RewardPool


class Release(Struct, frozen=True):
    """Groups that are done with, by what becomes of them."""

    to_return: list[int]
    to_write: list[int]
    to_drop: list[int]
    part_file: str


class ActorService(Service):
    def __init__(self, token: str) -> None:
        super().__init__(token)
        self._held: dict[int, Group] = {}

    @remote
    async def start(self, config: Config, model_dir: str) -> None:
        def load_prompter() -> Prompter:
            import_tokenizers_only()
            return Prompter(Path(model_dir), config.data.chat_template_kwargs)

        rewards = RewardPool(config.reward, config.rollout)
        prompter, _ = await asyncio.gather(asyncio.to_thread(load_prompter), rewards.start())
        self._actor = Actor(prompter, rewards, config.rollout.timeout_s)
        self._timeout_s = config.run.timeout_s

    @remote
    async def run_group(self, job: GroupJob, engine: Endpoint, hold: bool) -> GroupSummary:
        client = EngineClient(self.session, engine, self._timeout_s)
        group, summary = await self._actor.run_group(job, client)
        if hold:
            self._held[job.group_id] = group
        return summary

    @remote
    async def load_step(self, folder: str, step: int, vocab_size: int) -> list[GroupSummary]:
        groups = await asyncio.to_thread(episode_log.read_step, Path(folder), step, vocab_size)
        self._held.update((group.group_id, group) for group in groups)
        return [GroupSummary.of(group, []) for group in groups]

    @remote
    async def fetch(self, group_ids: list[int]) -> list[Group]:
        return [self._held[group_id] for group_id in group_ids]

    @remote
    async def release(self, order: Release) -> list[bytes]:
        """Gives the episode lines of each group in `to_return`."""
        for group_id in order.to_drop:
            del self._held[group_id]
        written = [self._held.pop(group_id) for group_id in order.to_write]
        returned = [self._held.pop(group_id) for group_id in order.to_return]

        def encode() -> list[bytes]:
            if written:
                with gzip.open(order.part_file, "wb", compresslevel=3) as file:
                    file.writelines(map(episode_log.to_lines, written))
            return [episode_log.to_lines(group) for group in returned]

        return await asyncio.to_thread(encode)


if __name__ == "__main__":
    main(ActorService)
