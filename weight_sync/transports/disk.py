"""Sync through the run folder, with no process group: whole weights, or only what changed."""

import asyncio
import shutil

from msgspec.structs import replace

from offbeat.launch.fleet.members import LiveEngine, on_each
from offbeat.launch.preflight import Job
from offbeat.weight_sync.colocation import Turns
from offbeat.weight_sync.learner_weights import LearnerWeights
from offbeat.weight_sync.rank_weights import Sent, Verify


class FileTransport:
    def __init__(self, job: Job, weights: LearnerWeights, turns: Turns, deltas: bool) -> None:
        self.overlaps_training = not job.config.engine.colocate
        self._weights, self._turns, self._deltas = weights, turns, deltas
        self._channel = weights.new_channel()
        self._folder = job.folder.scratch / self._channel
        self._base: int | None = None  # the version that the learner has a copy of

    def recipients(self, engines: list[LiveEngine], version: int) -> list[LiveEngine]:
        return [engine for engine in engines if engine.version != version]

    async def send(self, engines: list[LiveEngine], version: int, verify: Verify) -> list[Sent]:
        """The engines go on until the files are ready. One that fails to load them is ended."""
        await self.aclose()
        # Names are new each time, since another node may have cached an old listing.
        whole, delta = self._folder / f"whole-{version}", self._folder / f"delta-{version}"
        patched, delta_bytes = [], None
        if self._deltas and self._base != version:
            base, self._base = self._base, None  # in case this breaks off
            delta_bytes = await self._weights.write_delta(self._channel, delta)
            self._base = version
            if base is not None and delta_bytes is not None:
                # An engine has a version only after a checked sync. Only ours have the loader.
                patched = [e for e in engines if e.version == base and e.is_managed]
        if patched == engines:
            sent = await self._weights.hash_weights(verify)
            sent[0] = replace(sent[0], size_bytes=delta_bytes or 0)
        else:
            sent = await self._weights.write(whole, verify)
        await on_each(engines, lambda engine: engine.pause("retract"))

        async def load(engine: LiveEngine) -> None:
            await engine.wake()
            with engine.loading():
                if engine in patched:
                    await engine.client.load_delta(str(delta), version)
                else:
                    await engine.client.load_folder(str(whole), version)

        async with self._turns.for_engines():
            await on_each(engines, load)
        return sent

    async def aclose(self) -> None:
        """Remove the last sync's files."""
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
