"""One attempt at a run: start the roles from a checkpoint, wire the loop's parts, and run it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from offbeat.launch.control.delivery import Delivery
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.offline import Offline
from offbeat.launch.control.publisher import Publisher
from offbeat.launch.control.recorder import Recorder
from offbeat.launch.control.sampling import Rollouts
from offbeat.launch.control.saver import Saver
from offbeat.launch.control.status_writer import StatusWriter
from offbeat.launch.fleet.engine_process import describe_model
from offbeat.launch.fleet.fleet import Fleet
from offbeat.launch.fleet.starter import Starter
from offbeat.launch.launchers.cluster import Cluster
from offbeat.launch.loop import Loop, train
from offbeat.launch.monitor.display import Display
from offbeat.launch.monitor.timeline import Timeline
from offbeat.launch.placement.engine_limits import replayed_routing
from offbeat.launch.preflight import Job
from offbeat.launch.storage.checkpoints import Checkpoint
from offbeat.launch.storage.trace import Trace
from offbeat.rollout.engines.client import new_session
from offbeat.runtime import network, rpc
from offbeat.runtime.registry import Registry
from offbeat.runtime.stop import Stop, Stopped
from offbeat.runtime.supervisor import Background, Supervisor


class Attempt:
    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        checkpoint: Checkpoint | None,
        is_first: bool,
        display: Display,
        stop: Stop,
        drill: Loop | None = None,
    ) -> None:
        """A `drill` takes the place of the step loop, and leaves no model."""
        routing = replayed_routing(job.config, job.architecture)
        self._timeline = Timeline(Trace(job.folder.trace if job.config.run.trace else None))
        self.recorder = Recorder(job.config, job.folder, display, self._timeline, routing)
        self._fleet: Fleet | None = None
        self._job, self._cluster, self._checkpoint = job, cluster, checkpoint
        self._required_urls = job.config.engine.urls if is_first else []
        self._say, self._stop, self._drill = display.say, stop, drill
        self._status_writer = StatusWriter(job.folder, self._timeline)

    @property
    def has_started(self) -> bool:
        """Every role came up, and the first sync went through."""
        return self._fleet is not None and self._fleet.is_running

    async def run(self) -> None:
        """However it ends, none of its processes is left."""
        supervisor, loop = Supervisor(), asyncio.get_running_loop()
        async with (
            open_fleet(self._job, self._cluster, supervisor, self._say) as fleet,
            contextlib.AsyncExitStack() as stack,
        ):
            self._fleet = fleet
            supervisor.background(self._status_writer.run(fleet))

            def on_stop() -> None:
                self._say("A signal asks the run to stop.")
                fleet.changes.notify()
                if not self.has_started:  # so there is nothing to save
                    supervisor.fail(Stopped())

            with self._stop.reacting(lambda: loop.call_soon_threadsafe(on_stop)):
                await supervisor.run(self._train(fleet, supervisor, stack))

    async def _train(
        self, fleet: Fleet, supervisor: Supervisor, stack: contextlib.AsyncExitStack
    ) -> None:
        job, checkpoint, background = self._job, self._checkpoint, supervisor.background
        step = checkpoint.step if checkpoint else 0
        recorder, timeline, stop = self.recorder, self._timeline, self._stop
        learners = await start_roles(
            job, self._cluster, fleet, background, timeline, checkpoint, self._required_urls
        )
        for line in await learners.kernel_lines():
            self._say(line)
        delivery = Delivery(job.config, learners, recorder)
        source: Offline | Rollouts
        if not job.config.is_online:
            source = Offline(job, fleet, learners, delivery, recorder, timeline, stop, background)
        else:
            publisher = Publisher(job, fleet, learners, recorder, timeline, stop, background)
            stack.push_async_callback(publisher.aclose)
            source = Rollouts(job, fleet, publisher, delivery, timeline, background)
            self._status_writer.backlog = source.backlog
            if checkpoint:
                await source.restore(checkpoint)
        saver = Saver(job, step, learners, source.save, recorder, timeline, background, self._say)
        timeline.restart()
        self._status_writer.state = "training"
        steps = range(step + 1, job.steps + 1)
        await (self._drill or train)(steps, source, learners, recorder, saver)
        if not self._drill:
            self._status_writer.state = "exporting"
            await learners.weights.export()
        timeline.trace.flush()


@contextlib.asynccontextmanager
async def open_fleet(
    job: Job, cluster: Cluster, supervisor: Supervisor, say: Callable[[str], None]
) -> AsyncIterator[Fleet]:
    """It has the job's nodes, and no role yet."""
    registry = Registry()
    async with contextlib.AsyncExitStack() as stack:
        listener = cluster.listen()
        url = network.url_of(listener)
        stack.push_async_callback((await rpc.serve(registry, listener, cluster.token)).cleanup)
        nodes = await stack.enter_async_context(cluster.reserve(job.placement))
        session = await stack.enter_async_context(new_session())
        yield Fleet(job, Starter(job, cluster, nodes, registry, url, session), supervisor, say)
        registry.finished.set()


async def start_roles(
    job: Job,
    cluster: Cluster,
    fleet: Fleet,
    background: Background,
    timeline: Timeline,
    checkpoint: Checkpoint | None,
    required_urls: list[str],
) -> Learners:
    describe_model(job)
    actors = background(fleet.start_actors())
    engines = background(fleet.start_engines(required_urls))
    peers = await fleet.start_learners()
    if job.placement.shares_gpus:  # SGLang sizes its cache from the memory that is free
        await engines
    learners = await Learners.start(job, peers, fleet.turns, timeline, checkpoint, cluster.address)
    await asyncio.gather(actors, engines)
    return learners
