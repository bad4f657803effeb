"""Checks a batch of trials on its way from Hydra's sweeper to its launcher."""

import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from msgspec.structs import replace

from offbeat.configs.compose import compose
from offbeat.configs.errors import OffbeatError
from offbeat.configs.schema import Config
from offbeat.configs.sweeps import from_hydra
from offbeat.launch.monitor.metric_export import check_sinks
from offbeat.launch.preflight import check_model, check_user_code, resolve_config
from offbeat.launch.storage import code_copy, resume
from offbeat.launch.storage.result import read_result
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.sweep.trial import RunTrial, Trial


class CheckingLauncher:
    """Wraps a Hydra launcher. It checks each trial, copies its code, and skips finished ones."""

    def __init__(self, launcher: Launcher, task: RunTrial) -> None:
        self._launcher, self._task = launcher, task

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        trials = [self._task.trial([*map(from_hydra, values)]) for values in job_overrides]
        checked = [self._check(trial, is_first_batch=initial_job_idx == 0) for trial in trials]
        returns: dict[int, JobReturn] = {}
        for index, (trial, settled) in enumerate(zip(trials, checked, strict=True)):
            folder = RunFolder(Path(trial.run_dir))
            if settled and (result := read_result(folder)) and result.steps == settled[1]:
                print(f"The run in {folder.path} has finished already.", file=sys.stderr)
                trial = replace(trial, exit_code=0, score=result.score)
                returns[index] = JobReturn(job_overrides[index], status=JobStatus.COMPLETED)
                returns[index].return_value = result.score
            elif settled:
                code_copy.submit(folder, settled[0])
            self._task.record(trial)
        if due := [index for index in range(len(trials)) if index not in returns]:
            launched = self._launcher.launch([job_overrides[i] for i in due], initial_job_idx)
            returns.update(zip(due, launched, strict=True))
        return [returns[index] for index in range(len(trials))]

    def _check(self, trial: Trial, is_first_batch: bool) -> tuple[Config, int] | None:
        """Check a trial. A mistake in the first batch, which is all of a grid, ends the sweep."""
        try:
            config, steps = resolve_config(
                compose(self._task.overrides(trial), self._task.config_file)
            )
            folder = RunFolder(Path(trial.run_dir))
            folder.check_usable()
            resume.check_config(folder, config)
            check_user_code(config, folder, is_submitting=True)
            check_sinks(config.log)
            check_model(config, prefers_cache=True)
        except OffbeatError as error:
            if is_first_batch:
                raise type(error)(f"In the trial {' '.join(trial.overrides)}: {error}") from None
            return None
        return config, steps
