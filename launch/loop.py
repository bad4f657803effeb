"""The step loop. Synchronous training is this same loop with `staleness.max_lag=0`."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from offbeat.launch.control.batch import AllGroupsFiltered, Batch
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.recorder import Recorder
from offbeat.launch.control.saver import Saver
from offbeat.launch.storage.run_folder import Metrics
from offbeat.runtime.stop import Stopped


class BatchSource(Protocol):
    """Where batches come from: live rollouts, a replay or examples. Only waits raise Stopped."""

    async def publish(self, version: int) -> None:
        """Start to give engines the learner's weights. It returns once the learner may compute."""

    async def next_part(self, step: int) -> Batch:
        """Have the learner fetch the step's next groups: all, or those that finished early.

        Until the next call, the learner prefetches the groups after them, while it computes.
        """

    async def wait_for_sync(self) -> None:
        """Wait until nothing reads the learner's weights."""

    def observe(self, line: Metrics) -> None:
        """Take the metrics of the step that has just ended."""

    async def finish(self) -> None:
        """Wait for the last evaluation."""


Loop = Callable[[range, BatchSource, Learners, Recorder, Saver], Awaitable[None]]


async def train(
    steps: range, source: BatchSource, learners: Learners, recorder: Recorder, saver: Saver
) -> None:
    """Train these steps, and save at the end, also when a signal or a filter stops the run."""
    try:
        for step in steps:
            await source.publish(step - 1)
            batch = Batch(step, [], is_complete=False)
            while not batch.is_complete:
                part = await source.next_part(step)
                await learners.accumulate(part)
                batch += part
            await source.wait_for_sync()
            stats = await learners.update(step)
            source.observe(recorder.step(batch, stats))
            await saver.after_step(step)
        await source.publish(steps.stop - 1)
        await source.finish()
    except (Stopped, AllGroupsFiltered):
        await source.wait_for_sync()
        await saver.finish()
        raise
    await saver.finish()
