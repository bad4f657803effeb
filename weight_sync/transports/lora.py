"""Give every engine the learner's LoRA adapter, as a PEFT folder under a new name each version.

Nothing pauses: a request keeps the adapter that it started with, and has that adapter's own cache.
"""

import asyncio
import secrets
import shutil

from offbeat.launch.control.learners import Learners
from offbeat.launch.fleet.fleet import Fleet
from offbeat.launch.fleet.members import LiveEngine, briefly, on_each
from offbeat.launch.preflight import Job
from offbeat.rollout.engines.client import Adapter
from offbeat.weight_sync.rank_weights import NO_CHECKSUMS, Verify
from offbeat.weight_sync.verification import verify_weights

_PREFIX = "offbeat-"


class AdapterSync:
    def __init__(self, job: Job, learners: Learners, fleet: Fleet) -> None:
        self.bytes_sent = 0  # to each engine, by the last sync
        self.overlaps_training = not job.config.engine.colocate  # forward_backward may go on
        self._weights, self._fleet = learners.weights, fleet
        self._name = _PREFIX + secrets.token_hex(4)  # an earlier attempt had other weights
        self._folder = job.folder.scratch / self._weights.new_channel()
        self._loaded: dict[LiveEngine, list[str]] = {}

    async def publish(self, version: int, engines: list[LiveEngine]) -> None:
        """An engine that it doesn't reach is ended."""
        engines, adapter = list(engines), Adapter(f"{self._name}-{version}", version)
        await self._verify_bases([e for e in engines if not (e.is_managed or e.syncs)])
        shutil.rmtree(self._folder, ignore_errors=True)
        folder = self._folder / adapter.name
        sent = await self._weights.write(folder, NO_CHECKSUMS)
        self.bytes_sent = sum(part.size_bytes for part in sent)
        self._loaded = {engine: self._loaded.get(engine, []) for engine in engines}

        async def load(engine: LiveEngine) -> None:
            await engine.wake()
            if engine.adapter != adapter:
                with engine.loading():
                    names = await engine.client.load_adapter(adapter.name, str(folder))
                self._loaded[engine] = [name for name in names if name.startswith(_PREFIX)]
            if engine.version is None:
                await engine.client.resume()
            engine.adapter = adapter
            engine.note_sync(version)
            await self._unload(engine, keep={adapter.name, *engine.adapter_groups})

        async with self._fleet.turns.for_engines():
            await on_each(engines, load)

    async def aclose(self) -> None:
        """Servers that we did not start outlive the run."""
        theirs = [engine for engine in self._loaded if not engine.is_managed]
        await asyncio.gather(*(briefly(self._unload(engine, keep=set())) for engine in theirs))

    async def _verify_bases(self, engines: list[LiveEngine]) -> None:
        """No sync sends the base model, and a user's server may have loaded another."""
        if engines:
            verify = Verify(list(dict.fromkeys(engine.layout for engine in engines)), 0, 1)
            base = await self._weights.hash_base(verify)
            await on_each(engines, lambda engine: verify_weights(engine, verify, [base]))

    async def _unload(self, engine: LiveEngine, keep: set[str]) -> None:
        for name in set(self._loaded[engine]) - keep:
            await engine.client.unload_adapter(name)
            self._loaded[engine].remove(name)
