"""Move a batch from its actors to the learner and the record, or find that an actor is gone."""

import asyncio
import contextlib

from offbeat.launch.control.batch import Batch, HeldGroup
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.recorder import Recorder
from offbeat.launch.fleet.life import Lost
from offbeat.launch.fleet.members import LiveActor
from offbeat.launch.roles.actor import ActorService


class Delivery:
    def __init__(self, learners: Learners, recorder: Recorder) -> None:
        self._learners, self._recorder = learners, recorder

    async def deliver(self, batch: Batch) -> bool:
        """If true, all its actors were alive to the last, and the batch no longer needs them."""
        return await self._learners.fetch(batch) and await self._recorder.collect(batch)

    async def release(self, batch: Batch) -> None:
        async def release_from(actor: LiveActor, groups: list[HeldGroup]) -> None:
            with contextlib.suppress(Lost):
                await actor.call(ActorService.release, [group.group_id for group in groups])

        await asyncio.gather(*(release_from(*held) for held in batch.by_actor.items()))
