"""The controller process: start the roles, wire the loop's parts together, and run it."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from offbeat.configs.compose import to_yaml
from offbeat.configs.errors import RunError
from offbeat.launch.control.actors import Actors
from offbeat.launch.control.evaluation import Evaluation, Evaluator
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.metrics import Metrics
from offbeat.launch.control.recorder import Recorder
from offbeat.launch.control.replay import Replay
from offbeat.launch.control.sampling import Rollouts
from offbeat.launch.control.sync import WeightSync
from offbeat.launch.display import Display
from offbeat.launch.launchers.local import LocalLauncher, Meeting
from offbeat.launch.loop import BatchSource, train
from offbeat.launch.preflight import Job
from offbeat.launch.process_setup import LOG_FORMAT
from offbeat.launch.rpc import Peer
from offbeat.launch.run_folder import RunFolder
from offbeat.rollout.data.dataset import task_order

log = logging.getLogger(__name__)


class Result(Struct, frozen=True):
    run_dir: str
    model_dir: str
    steps: int
    metrics: Metrics  # of the last step
    evaluations: list[Evaluation]


async def run_job(job: Job, meeting: Meeting, display: Display) -> Result:
    folder = job.folder
    folder.create(to_yaml(job.config))
    recorder = Recorder(job.config, folder, display)
    with _logging_to(folder.log("controller")), display.running(job):
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
            launcher = await cleanup.enter_async_context(LocalLauncher.open(job, meeting))
            await launcher.supervisor.run(_run(job, launcher, recorder, cleanup))
        if not recorder.tokens_trained:
            raise RunError(f"Every group failed, so nothing was trained. See {folder.logs}.")
    return Result(
        str(folder.path), str(folder.model), job.steps, recorder.last_step, recorder.evaluations
    )


async def _run(
    job: Job, launcher: LocalLauncher, recorder: Recorder, cleanup: contextlib.AsyncExitStack
) -> None:
    config, background = job.config, launcher.supervisor.background

    engines_ready = background(launcher.engines())

    async def start_learners() -> Learners:
        peers = await launcher.learners()
        if job.placement.shares_gpus:  # SGLang sizes its cache from the memory that is free
            await engines_ready
        return await Learners.start(job, peers, launcher.group_env)

    async def start_actors() -> list[Peer]:
        peers = await launcher.actors()
        if job.dataset:
            await Actors.start(peers, config, str(job.model_dir))
        return peers

    learners, peers, engines = await asyncio.gather(
        background(start_learners()), background(start_actors()), engines_ready
    )
    source: BatchSource
    if job.dataset is None:
        source = Replay(
            RunFolder(Path(config.data.replay or "")),
            job.recorded_groups,
            peers,
            job.architecture.vocab_size,
        )
    else:
        sync = WeightSync(job, learners, engines)
        cleanup.push_async_callback(sync.close)
        await sync.open(launcher.sync_host)
        actors = Actors(config, peers, engines)
        tasks = task_order(job.dataset.train, config.train.seed, config.data.shuffle)
        evaluator = Evaluator(config, job.dataset.eval_sets, actors)
        source = Rollouts(config, tasks, actors, sync, evaluator, recorder.evaluation, background)
    await train(job.steps, source, learners, recorder)


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    root, handler = logging.getLogger("offbeat"), logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    try:
        yield
    except BaseException:
        log.exception("The run stopped.")
        raise
    finally:
        root.removeHandler(handler)
        handler.close()
