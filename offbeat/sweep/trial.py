"""Runs one trial of a sweep, as the task that Hydra's launcher calls, here or in a Slurm job."""

import hashlib
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from msgspec import Struct
from msgspec.structs import replace

from offbeat.configs.sweeps import from_hydra
from offbeat.launch.launchers import slurm_job
from offbeat.launch.storage.result import read_result
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime import child_process, stop
from offbeat.runtime.files import write_json
from offbeat.runtime.machine import this_job

_MAX_NAME_BYTES = 120


class Trial(Struct, frozen=True):
    """One run of a sweep and, once it has ended, its result."""

    overrides: list[str]  # those that set it apart
    run_dir: str
    exit_code: int | None = None  # None until it ends
    score: float | None = None


def folder_name(overrides: list[str]) -> str:
    """Name a trial's folder after its values, so that a second sweep finds the trial again."""
    text = ",".join(sorted(overrides)) or "trial"
    name = re.sub(r"[^\w.=,+-]", "_", text).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return name if name == text else f"{name}-{digest}"


@dataclass(frozen=True)
class RunTrial:
    """Hydra's task function, which runs a trial in a child process. A launcher may pickle it."""

    shared: list[str]  # overrides
    config_file: Path | None
    folder: Path
    typed_folder: str  # the same, with any reference to the environment
    records: Path  # a file for each trial of this sweep

    def trial(self, overrides: list[str]) -> Trial:
        return Trial(overrides, str(self.folder / folder_name(overrides)))

    def overrides(self, trial: Trial) -> list[str]:
        return [*self.shared, *trial.overrides, f"run.dir={self._typed_dir(trial)}"]

    def record(self, trial: Trial) -> None:
        path = self.records / f"{Path(trial.run_dir).name}.json"
        write_json(path, replace(trial, run_dir=self._typed_dir(trial)))

    def _typed_dir(self, trial: Trial) -> str:
        return f"{self.typed_folder}/{Path(trial.run_dir).name}"

    def __call__(self, config: object) -> float | None:
        """Run the trial and return its score. A failure raises nothing, so the others go on."""
        trial = self.trial([from_hydra(item) for item in HydraConfig.get().overrides.task])
        arguments = self.overrides(trial)
        arguments += ["--config", str(self.config_file)] if self.config_file else []
        in_slurm = os.environ.get("SUBMITIT_EXECUTOR") == "slurm"
        command = [*child_process.python_module("offbeat"), "train", *arguments]
        if in_slurm:
            meeting = self.records / ".meeting-{}-{}".format(*this_job() or ())
            command = [*child_process.python_module("offbeat.slurm"), str(meeting), *arguments]
            if not slurm_job.is_head():
                _run(command)
                return None
        self.record(trial)
        code, was_signalled = _run(command)
        result = read_result(RunFolder(Path(trial.run_dir))) if code == 0 else None
        score = result.score if result else None
        self.record(Trial(trial.overrides, trial.run_dir, code, score))
        if in_slurm and code == stop.EXIT_CODE:
            _requeue()
        if was_signalled and not in_slurm:
            raise stop.Stopped
        return score


def _run(command: list[str]) -> tuple[int, bool]:
    """Run the trial, passing any stop signal on. Return its exit code, and whether one came."""
    with (
        stop.listening(restores=True) as signals,
        child_process.running(command, stdout=2) as process,
        signals.reacting(lambda: process.send_signal(signal.SIGUSR1)),
    ):
        return process.wait(), signals.requested


def _requeue() -> None:
    """Requeue the job, through submitit's signal handler. A cancelled job must not come back."""
    from submitit import JobEnvironment

    query = ["squeue", "--noheader", "--job", JobEnvironment().job_id, "--format", "%T"]
    if "RUNNING" in subprocess.run(query, capture_output=True, text=True).stdout:
        signal.raise_signal(getattr(signal, f"SIG{JobEnvironment.USR_SIG}"))
    sys.exit(stop.EXIT_CODE)
