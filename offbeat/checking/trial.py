"""Runs a few real training steps for a check, in a folder that is kept only if they fail."""

import asyncio
import contextlib
import dataclasses
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from offbeat.configs.errors import OffbeatError, RunError
from offbeat.configs.schema import Config
from offbeat.launch import controller
from offbeat.launch.attempt import Attempt
from offbeat.launch.job import Job
from offbeat.launch.launchers.cluster import Cluster
from offbeat.launch.loop import Loop
from offbeat.launch.monitor.display import Display
from offbeat.launch.storage import resume
from offbeat.launch.storage.run_folder import Metrics, RunFolder
from offbeat.rollout.data.tasks import DataTask
from offbeat.runtime.files import read_lines
from offbeat.runtime.log_file import logging_to
from offbeat.runtime.stop import Stop, Stopped

_TASKS, _EVAL_TASKS = 4, 2  # of each set
_NEW_TOKENS, _AGENT_TOKENS = 64, 1024


def brief_settings(config: Config, steps: int, replicas: int, folder: RunFolder) -> dict[str, Any]:
    """Settings for a few small steps in which every group trains, whatever its rewards."""
    train, rollout = config.train, config.rollout
    tokens = min(rollout.max_new_tokens, _AGENT_TOKENS if config.has_agent else _NEW_TOKENS)
    buffer = config.method.reward.overlong.buffer
    return {
        "run.dir": str(folder.path),
        "log.sinks": [],
        "log.project": Config().log.project,
        "train.steps": steps,
        "train.prompts_per_step": min(train.prompts_per_step, max(2, replicas * train.minibatches)),
        "train.skip_flat_groups": False,
        "train.warmup_steps": 0,
        "rollout.max_new_tokens": tokens,
        "eval.max_new_tokens": config.eval.max_new_tokens and tokens,
        "method.reward.overlong.buffer": buffer and min(buffer, tokens),
    }


@contextlib.contextmanager
def kept_on_failure(folder: RunFolder, what: str) -> Iterator[None]:
    try:
        yield
    except (OffbeatError, Stopped) as error:
        if not folder.logs.exists():
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        cause = "A signal stopped it." if isinstance(error, Stopped) else error
        raise RunError(f"{what} failed, and its logs are in {folder.logs}. {cause}") from None
    shutil.rmtree(folder.path, ignore_errors=True)


def shortened(job: Job, config: Config) -> Job:
    """Cut a job to a few tasks of each set, and turn off filters, which might refuse them all."""
    filters = {"zero_variance": False, "mean_band": None}
    method = replace(config.method, filter=replace(config.method.filter, **filters))
    dataset = job.dataset and dataclasses.replace(
        job.dataset,
        train=_some(job.dataset.train, max(_TASKS, config.train.prompts_per_step)),
        eval_sets={name: tasks[:_EVAL_TASKS] for name, tasks in job.dataset.eval_sets.items()},
    )
    recorded = job.recorded_groups[: config.train.steps]
    config = replace(config, method=method)
    return dataclasses.replace(job, config=config, dataset=dataset, recorded_groups=recorded)


def attempt(job: Job, cluster: Cluster, stop: Stop, probe: Loop | None = None) -> list[Metrics]:
    """Train the job, from the folder's checkpoint if there is one, and return its metrics."""
    display = Display(sys.stderr)
    controller.prepare_folder(job, display)
    checkpoint = resume.rewind(job.folder)
    with (
        logging_to(job.folder.log("controller")),
        display.running(job, checkpoint.step if checkpoint else 0),
    ):
        asyncio.run(Attempt(job, cluster, checkpoint, True, display, stop, probe).run())
    lines = [*read_lines(job.folder.metrics)]
    if not all(line["tokens/trained"] and not line["updates/skipped"] for line in lines):
        raise RunError(
            "A step trained nothing: its episodes failed, or its gradient was not finite."
        )
    return lines


def _some(tasks: list[DataTask], count: int) -> list[DataTask]:
    by_set = defaultdict(list)
    for task in tasks:
        by_set[task.set].append(task)
    return [task for own in by_set.values() for task in own[:count]]
