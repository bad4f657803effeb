"""Sync by broadcast, from each pipeline stage to all ranks of all engines."""

import asyncio
import contextlib
import itertools
import logging
import secrets
from dataclasses import dataclass
from typing import Any

from offbeat.configs.errors import RunError
from offbeat.launch.fleet.members import LiveEngine, briefly, on_each
from offbeat.launch.preflight import Job
from offbeat.rollout.engines.client import EngineError, RequestFailed
from offbeat.runtime.process_handle import Lost
from offbeat.weight_sync.buckets import Bucket
from offbeat.weight_sync.learner_weights import LearnerWeights
from offbeat.weight_sync.rank_weights import Sent, Verify

log = logging.getLogger(__name__)

_MAX_BROKEN_SYNCS = 5  # in a row, with no engine to blame


class _Broken(Exception):
    """A broadcast broke off. The first to complain need not be the cause."""

    def __init__(self, message: str, first: LiveEngine | None = None) -> None:
        super().__init__(message)
        self.first = first


@dataclass(frozen=True)
class _Stage:
    """The sync group of one pipeline stage."""

    name: str
    address: tuple[str, int]
    buckets: list[Bucket]


class BroadcastTransport:
    def __init__(self, job: Job, weights: LearnerWeights) -> None:
        # Two NCCL groups that two threads drive on one GPU can deadlock, if both wait for peers.
        self.overlaps_training = job.placement.device == "cpu" or len(job.placement.learners) == 1
        self._job, self._weights, self._channel = job, weights, weights.new_channel()
        self._pause = job.config.sync.pause
        self._stages: list[_Stage] = []
        self._members: list[LiveEngine] = []  # of the stages' groups
        self._broken_syncs = 0

    def recipients(self, engines: list[LiveEngine], version: int) -> list[LiveEngine]:
        """Those that have the version too, so that the groups form once for a new engine."""
        return list(engines)

    async def send(self, engines: list[LiveEngine], version: int, verify: Verify) -> list[Sent]:
        """Gives nothing if the broadcast broke off."""
        await on_each(engines, lambda engine: engine.pause(self._pause))
        if joins := engines != self._members:
            await self._disband()
            await self._form(engines)
        await on_each(engines, lambda engine: engine.client.begin_update())
        stages, sent = [*range(len(self._stages))], []
        try:
            # NCCL can't be stopped while a group forms, so new ones take that risk one at a time.
            for together in [[stage] for stage in stages] if joins else [stages]:
                named = version if stages[-1] in together else None
                sent += await self._transfer(together, named, verify, joins)
        except _Broken as error:
            self._blame(engines, error)
            return []
        await on_each(engines, lambda engine: engine.client.end_update())
        self._broken_syncs = 0
        return sent

    async def aclose(self) -> None:
        """Servers that we did not start outlive the run, so they leave its groups."""
        await asyncio.gather(*(briefly(self._leave(e)) for e in self._members if not e.is_managed))

    async def _transfer(
        self, stages: list[int], version: int | None, verify: Verify, joins: bool
    ) -> list[Sent]:
        if gone := [engine.handle.cause for engine in self._members if engine.handle.cause]:
            await self._disband()
            raise _Broken(gone[0])
        sending = asyncio.create_task(self._send(stages, verify))
        # An engine that refused its first bucket would end the group while others still connect,
        # and gloo then waits for them in vain. NCCL may need that bucket in order to connect.
        is_gloo = self._job.placement.device == "cpu"
        joined = asyncio.Barrier(len(self._members) if is_gloo else 1) if joins else None
        receiving = [
            asyncio.create_task(self._receive(engine, lane, version, joined))
            for engine in self._members
            for lane in self._lanes(engine, [self._stages[stage] for stage in stages])
        ]
        try:
            with contextlib.ExitStack() as loading:
                for engine in self._members:
                    loading.enter_context(engine.loading())
                await asyncio.gather(sending, *receiving)
            return sending.result()
        except _Broken:
            await _cancel(receiving)
            await self._disband()
            # Cancelled, the call might reach only some ranks, which would then be out of step.
            with contextlib.suppress(_Broken):
                await sending
            raise
        finally:
            await _cancel([sending, *receiving])

    async def _send(self, stages: list[int], verify: Verify) -> list[Sent]:
        sent = await self._weights.broadcast(self._channel, stages, verify)
        if errors := [part.error for part in sent if part.error]:
            raise _Broken(f"The learner could not send: {errors[0]}")
        return sent

    def _lanes(self, engine: LiveEngine, stages: list[_Stage]) -> list[list[_Stage]]:
        """SGLang serves one request at a time, and NCCL groups need one order on all ranks."""
        takes_all_at_once = engine.layout.as_sent and self._job.placement.device == "cpu"
        return [[stage] for stage in stages] if takes_all_at_once else [stages]

    async def _receive(
        self,
        engine: LiveEngine,
        stages: list[_Stage],
        version: int | None,
        joined: asyncio.Barrier | None,
    ) -> None:
        """The last bucket names `version`. Nothing is served before the update ends."""
        # The stages take turns, so that each gathers its next bucket while the others send.
        rounds = itertools.zip_longest(*([(s.name, b) for b in s.buckets] for s in stages))
        turns = [turn for each in rounds for turn in each if turn]
        # Requests that pause in place keep their cache. Salts keep new ones away.
        flushes = self._pause == "retract" or not engine.syncs
        try:
            async with engine.handle.guard():
                if joined:
                    for stage in stages:
                        await self._join(engine, stage)
                    await joined.wait()
                for number, (group, bucket) in enumerate(turns, 1):
                    named = version if number == len(turns) else None
                    await engine.client.receive_bucket(
                        group, bucket.shapes, bucket.dtype, named, flushes and named is not None
                    )
        except (Lost, EngineError) as error:
            raise _Broken(str(error), engine) from None

    async def _join(self, engine: LiveEngine, stage: _Stage) -> None:
        offset, size = _ranks(self._members[: self._members.index(engine)]), _ranks(self._members)
        backend = "nccl" if self._job.placement.device == "cuda" else "gloo"
        await engine.client.join_group(stage.name, stage.address, offset, size, backend)

    async def _form(self, engines: list[LiveEngine]) -> None:
        names = [f"offbeat-{secrets.token_hex(8)}" for _ in range(self._job.config.parallel.pp)]
        opened = await self._weights.open_senders(self._channel, names, _ranks(engines))
        self._members = engines
        self._stages = [_Stage(name, *sender) for name, sender in zip(names, opened, strict=True)]

    async def _disband(self) -> None:
        """All leave at once, since one that waits for another is freed as that one closes."""
        # The sender gives up on a silent engine first, which frees those that waited with it.
        timeout_s = 2 * self._job.config.run.stall_timeout_s

        async def leave(engine: LiveEngine) -> None:
            try:
                with engine.loading():
                    async with asyncio.timeout(timeout_s):
                        await self._leave(engine)
            except TimeoutError:
                engine.handle.end(
                    f"{engine.handle.name} is stuck in a sync group after {timeout_s:g} s."
                )

        gone = [engine for engine in self._members if engine.handle.cause and not engine.is_managed]
        await asyncio.gather(
            self._weights.close_senders(self._channel, 2 * timeout_s),
            on_each(self._members, leave),
            *(briefly(self._leave(engine)) for engine in gone),
        )
        self._stages, self._members = [], []

    async def _leave(self, engine: LiveEngine) -> None:
        for stage in self._stages:
            with contextlib.suppress(RequestFailed):  # it may never have joined
                await engine.client.leave_group(stage.name)
        with contextlib.suppress(RequestFailed):
            await engine.client.end_update()

    def _blame(self, engines: list[LiveEngine], error: _Broken) -> None:
        log.warning("A sync broke off. %s", error)
        if any(engine.handle.cause for engine in engines):
            return
        if error.first:
            error.first.handle.end(str(error))
            return
        self._broken_syncs += 1
        if self._broken_syncs == _MAX_BROKEN_SYNCS:
            raise RunError(f"{_MAX_BROKEN_SYNCS} syncs in a row broke off. The last: {error}")


def _ranks(engines: list[LiveEngine]) -> int:
    """In a sync group the sender comes first, and then each engine's ranks."""
    return 1 + sum(engine.layout.tp for engine in engines)


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
