"""`offbeat check --cluster`: start the job in its allocation, and try each part that could fail."""

import contextlib
import dataclasses
import time

from offbeat.checking import trial
from offbeat.checking.notes import Note
from offbeat.configs.compose import with_settings
from offbeat.configs.errors import RunError
from offbeat.configs.schema import Config
from offbeat.launch import controller
from offbeat.launch.control.learners import Learners
from offbeat.launch.control.recorder import Recorder
from offbeat.launch.control.saver import Saver
from offbeat.launch.job import Job
from offbeat.launch.launchers.ray_cluster import OwnCluster
from offbeat.launch.loop import BatchSource, train
from offbeat.launch.monitor.detectors import train_infer_mismatch
from offbeat.launch.monitor.window import Window
from offbeat.launch.preflight import preflight, resolve_config, with_placement
from offbeat.launch.roles.learner import MegatronLearner
from offbeat.launch.storage.recording import longest_recorded
from offbeat.launch.storage.run_folder import Metrics, RunFolder
from offbeat.runtime.stop import Stop
from offbeat.trainer.gpus import GB


def check_cluster(config: Config, stop: Stop, own_cluster: OwnCluster | None) -> list[Note]:
    """Train one step, save and resume. The folder lies beside run.dir, to try the run's disk."""
    beside = RunFolder.named(config.run.dir).path
    folder = RunFolder(beside.with_name(f"{beside.name}-check-{time.time_ns():x}"))
    config, _ = resolve_config(with_settings(config, {"run.dir": str(folder.path)}))
    with contextlib.ExitStack() as stack:
        stack.enter_context(trial.kept_on_failure(folder, "The check"))
        with stop.reacting(stop.check):
            cluster = controller.open_cluster(config, stack, own_cluster)
            whole = preflight(config, cluster)
        settings = trial.brief_settings(config, 1, whole.placement.dp, folder)
        job = trial.shortened(whole, with_settings(config, settings | {"checkpoint.keep": 1}))
        without_eval = job.dataset and dataclasses.replace(job.dataset, eval_sets={})
        job = dataclasses.replace(job, dataset=without_eval)
        probes = _Probes(whole)
        (line,) = trial.attempt(job, cluster, stop, probes.first)
        probes.notes += _engine_notes(line, bool(config.lora.rank)) if config.is_online else []
        trial.attempt(with_placement(job, cluster), cluster, stop, probes.after_resume)
    return probes.notes


class _Probes:
    """Two stand-ins for the step loop, which test the learner before and after a resume."""

    def __init__(self, job: Job) -> None:
        self.notes: list[Note] = []
        self._job = job
        self._saved: list[list[float]] = []

    async def first(
        self,
        steps: range,
        source: BatchSource,
        learners: Learners,
        recorder: Recorder,
        saver: Saver,
    ) -> None:
        async with learners.sharing.for_learner():
            await self._collectives(learners)
            await self._full_length(learners)
        await train(steps, source, learners, recorder, saver)
        async with learners.sharing.for_learner():
            self._saved = await learners.call(MegatronLearner.fingerprint)

    async def after_resume(
        self, steps: range, source: BatchSource, learners: Learners, *_: object
    ) -> None:
        async with learners.sharing.for_learner():
            loaded = await learners.call(MegatronLearner.fingerprint)
        for rank, (before, after) in enumerate(zip(self._saved, loaded, strict=True)):
            if before != after:
                raise RunError(
                    f"After a resume, learner rank {rank} has other values than it saved."
                )
        text = "a checkpoint gave every rank its weights and optimizer back"
        self.notes.append(Note("resume", text))

    async def _collectives(self, learners: Learners) -> None:
        ranks = await learners.call(MegatronLearner.test_collectives)
        slowest = (f"{name} {min(rank[name] for rank in ranks) / GB:.3g}" for name in ranks[0])
        if speeds := ", ".join(slowest):
            self.notes.append(Note("network", f"all-reduces are right. In GB/s: {speeds}"))

    async def _full_length(self, learners: Learners) -> None:
        job = self._job
        tokens = job.dataset.longest_episode if job.dataset else longest_recorded(job.config)
        for _ in range(2):  # the second has the optimizer's moments beside its activations
            start = time.monotonic()
            peaks = await learners.call(
                MegatronLearner.train_at_length, tokens, job.config.train.lr
            )
        text = f"an update on sequences of {tokens:,} tokens took {time.monotonic() - start:.1f} s"
        text += f", and {max(peaks) / GB:.1f} GB of a GPU" if any(peaks) else ""
        self.notes.append(Note("learner", text))


def _engine_notes(line: Metrics, has_lora: bool) -> list[Note]:
    """Report on the sync. It followed an update, so an engine that ignored it would mismatch."""
    window = Window()
    window.add(line)
    if evidence := train_infer_mismatch(window):
        raise RunError(f"Engine and learner disagree. {evidence}")
    sent = (line["sync/bytes"] or 0) / GB
    checked = "" if has_lora else ", and the checksums are equal"
    return [
        Note("sync", f"{sent:.3g} GB took {line['time/sync']:.1f} s{checked}"),
        Note("parity", f"between engines and learner, mismatch/kl is {line['mismatch/kl']:.2g}"),
    ]
