"""Colocated roles alternate on a stand-in for the GPU's memory."""

import asyncio
import random
from types import SimpleNamespace

from offbeat.runtime.process_handle import ProcessHandle
from offbeat.weight_sync.colocation import Colocation
from offbeat.weight_sync.live_engine import LiveEngine


class Gpu:
    """Fails if the learner and an engine hold it at once. Each call takes a random time."""

    def __init__(self, rng):
        self.holders, self._rng = set(), rng

    async def delay(self, *arguments):
        for _ in range(self._rng.randrange(6)):
            await asyncio.sleep(0)

    async def take(self, name):
        self.holders.add(name)
        assert self.holders == {"learner"} or "learner" not in self.holders
        await self.delay()

    async def leave(self, name):
        await self.delay()
        self.holders.remove(name)

    def client(self, name):
        return SimpleNamespace(
            pause=self.delay,
            release_memory=lambda: self.leave(name),
            reclaim_memory=lambda: self.take(name),
        )


def test_colocated_roles_never_hold_the_memory_together_while_engines_start():
    async def run(gpu):
        sharing = Colocation(engines := [])
        await sharing.admit_learner(lambda to_host: (gpu.leave if to_host else gpu.take)("learner"))

        async def start_engines(names):
            for name in names:
                await gpu.delay()
                async with sharing.for_engines([], starting=(handle := ProcessHandle(name))):
                    await gpu.take(name)
                if name == "b":  # its start fails, and it is killed a while later
                    await gpu.leave(name)
                    handle.closed.set()
                else:
                    engines.append(LiveEngine(handle, gpu.client(name), None, is_managed=True))

        async def train():
            for version in range(4):
                async with sharing.for_learner():
                    assert ("learner" in gpu.holders) == (version > 0)
                    await gpu.take("learner")
                await gpu.delay()
                async with sharing.for_engines(list(engines)):
                    for engine in list(engines):
                        engine.version = version

        await asyncio.gather(train(), start_engines("abc"), start_engines("def"))
        assert gpu.holders == set("acdef")

    for seed in range(50):
        asyncio.run(run(Gpu(random.Random(seed))))
