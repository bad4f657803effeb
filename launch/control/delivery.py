"""Move groups from their actors to the learner and the record, or find that an actor is gone."""

import asyncio
import contextlib
import dataclasses

from offbeat.configs.schema import Config
from offbeat.launch.control.batch import Batch, HeldGroup, by_actor
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.recorder import Recorder
from offbeat.launch.fleet.members import LiveActor
from offbeat.launch.roles.actor import ActorService
from offbeat.runtime.process_handle import Lost


class Delivery:
    def __init__(self, config: Config, learners: Learners, recorder: Recorder) -> None:
        self._staleness, self._learners, self._recorder = config.staleness, learners, recorder
        self._fewest = config.method.fewest_samples

    async def deliver(self, part: Batch) -> Batch | None:
        """The groups as they will train, or None unless all their actors were alive to the last."""
        part = dataclasses.replace(part, fewest=self._fewest)
        try:
            if self._staleness.overdue == "mask":
                part = await self._masked(part)
        except Lost:
            return None
        is_delivered = await self._learners.fetch(part) and await self._recorder.collect(part)
        return dataclasses.replace(part, recorded=self._recorder.awaiting) if is_delivered else None

    async def prefetch(self, part: Batch) -> None:
        """Send the learner groups that `deliver` is likely to get next. It commits to nothing."""
        late = {group.group_id for group in self._late(part)}  # masking will change them
        groups = [group for group in part.groups if group.group_id not in late]
        await self._learners.prefetch(Batch(part.step, groups, fewest=self._fewest))

    async def release(self, groups: list[HeldGroup]) -> None:
        async def release_from(actor: LiveActor, held: list[HeldGroup]) -> None:
            with contextlib.suppress(Lost):
                await actor.call(ActorService.release, [group.group_id for group in held])

        self._learners.forget(groups)
        await asyncio.gather(*(release_from(*held) for held in by_actor(groups).items()))

    async def _masked(self, part: Batch) -> Batch:
        """The actor changes the group itself, so that what is recorded is what trains."""
        oldest = self._oldest_version(part)
        groups = {group.group_id: group for group in part.groups}

        async def mask_on(actor: LiveActor, held: list[HeldGroup]) -> None:
            summaries = await actor.call(ActorService.mask, [g.group_id for g in held], oldest)
            groups.update((summary.group_id, HeldGroup(actor, summary)) for summary in summaries)

        await asyncio.gather(*(mask_on(*held) for held in by_actor(self._late(part)).items()))
        return dataclasses.replace(part, groups=[*groups.values()])

    def _late(self, part: Batch) -> list[HeldGroup]:
        oldest = self._oldest_version(part)
        return [
            g for g in part.groups if g.oldest_version is not None and g.oldest_version < oldest
        ]

    def _oldest_version(self, part: Batch) -> int:
        return part.step - 1 - self._staleness.max_lag
