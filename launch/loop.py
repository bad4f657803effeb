"""The step loop. Synchronous training is this same loop with `staleness.max_lag=0`."""

from typing import Protocol

from offbeat.launch.control.batch import Batch
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.metrics import Stopwatch
from offbeat.launch.control.recorder import Recorder


class BatchSource(Protocol):
    """Live rollouts, which go on in the background, or a replay."""

    async def publish(self, version: int, clock: Stopwatch) -> None: ...
    async def next_batch(self, step: int) -> Batch: ...
    async def finish(self) -> None: ...


async def train(steps: int, source: BatchSource, learners: Learners, recorder: Recorder) -> None:
    await source.publish(0, Stopwatch())
    for step in range(1, steps + 1):
        clock = Stopwatch()
        with clock.time("wait"):
            batch = await source.next_batch(step)
        with clock.time("update"):
            stats = await learners.update(batch)
        await source.publish(step, clock)
        await recorder.step(batch, stats, clock)
    await learners.export()
    await source.finish()
