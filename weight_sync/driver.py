"""Bring every engine to the learner's weights, all or nothing, and prove it by checksum."""

from offbeat.launch.control.learners import Learners
from offbeat.launch.fleet.fleet import Fleet
from offbeat.launch.fleet.members import LiveEngine, on_each
from offbeat.launch.preflight import Job
from offbeat.weight_sync.rank_weights import Verify
from offbeat.weight_sync.transports.broadcast import BroadcastTransport
from offbeat.weight_sync.transports.disk import FileTransport
from offbeat.weight_sync.verification import verify_weights


class WeightSync:
    """Several may live at once, for different engines, so long as they publish in turn."""

    def __init__(self, job: Job, learners: Learners, fleet: Fleet, deltas: bool = True) -> None:
        """Without `deltas` it always sends everything, and the learner keeps no copy for it."""
        weights = learners.weights
        self._transport: BroadcastTransport | FileTransport
        if job.placement.transport == "broadcast":
            self._transport = BroadcastTransport(job, weights)
        else:
            deltas &= job.placement.transport == "delta"
            self._transport = FileTransport(job, weights, fleet.turns, deltas)
        self.bytes_sent = 0  # the most that the last sync gave any one engine
        self.overlaps_training = self._transport.overlaps_training  # forward_backward may go on
        self._verify_every = job.config.sync.verify_every
        self._turn, self._version = -1, -1

    async def publish(self, version: int, engines: list[LiveEngine]) -> None:
        """Try once. An engine that it doesn't reach stays paused, with no version, or is ended."""
        if not (engines := self._transport.recipients(engines, version)):
            return
        # The first sync may equal what an engine loaded itself, so the second is checked whole too.
        every = 1 if any(engine.syncs < 2 for engine in engines) else self._verify_every
        turn = self._turn + (version != self._version)
        verify = Verify(list(dict.fromkeys(e.layout for e in engines)), turn, every)
        if not (sent := await self._transport.send(engines, version, verify)):
            return

        async def verify_and_resume(engine: LiveEngine) -> None:
            await verify_weights(engine, verify, sent)
            await engine.client.resume()
            engine.note_sync(version)

        await on_each(engines, verify_and_resume)
        self._turn, self._version = turn, version
        self.bytes_sent = sum(part.size_bytes for part in sent)

    async def aclose(self) -> None:
        await self._transport.aclose()
