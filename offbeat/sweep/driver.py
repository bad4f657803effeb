"""Check a sweep, and hand it to Hydra."""

import contextlib
import importlib.util
import secrets
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import hydra
import msgspec
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from offbeat.configs import sweeps
from offbeat.configs.compose import compose, register_schema
from offbeat.configs.errors import ConfigError, OffbeatError
from offbeat.configs.overrides import read_override
from offbeat.configs.schema import Config
from offbeat.configs.user_file import read_user_file
from offbeat.launch.preflight import check_model, settle
from offbeat.launch.storage import code_copy, resume
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.sweep.outcome import Outcome
from offbeat.sweep.trial import RunTrial, Trial

MAX_TRIALS = 10_000
_REQUEUES = 1000  # a trial stops by itself when it makes no progress


def sweep(overrides: Sequence[str], config_file: Path | None = None) -> Outcome:
    parts = sweeps.split(overrides)
    choices = dict(item.lstrip("+").partition("=")[::2] for item in parts.hydra)
    folder = _folder(parts, choices, config_file)
    records = folder / ".sweeps" / secrets.token_hex(4)
    shared = [*(["--config", str(records / "shared.yaml")] if config_file else []), *parts.shared]
    task = RunTrial(shared, folder, records)
    settings = [*_defaults(choices), *parts.hydra, f"hydra.sweep.dir={_quoted(folder)}"]

    grid = _grid(parts.swept) if choices.get("hydra/sweeper", "basic") == "basic" else []
    checked = [_check(task.trial(values), parts.shared, config_file) for values in grid]
    records.mkdir(parents=True)
    if config_file:  # a trial may start long after the user has edited these
        shutil.copyfile(config_file, records / "shared.yaml")
    for trial, config in checked:
        code_copy.submit(RunFolder(Path(trial.run_dir)), config)
        task.record(trial)

    trouble = None
    register_schema()
    with hydra.initialize_config_module("offbeat.configs", "offbeat", version_base="1.3"):
        runner = GlobalHydra.instance().hydra
        assert runner
        try:
            with contextlib.redirect_stdout(sys.stderr):
                runner.multirun("train", task, [*settings, *parts.swept])
        except Exception as error:  # Hydra's plug-ins raise many unrelated types
            trouble = f"{type(error).__name__}: {error}"
    trials = [msgspec.json.decode(p.read_bytes(), type=Trial) for p in records.glob("*.json")]
    if trouble and all(trial.exit_code is None for trial in trials):
        raise ConfigError(f"Hydra could not run the sweep. {trouble}")
    return Outcome.of(str(folder), trials, trouble)


def _folder(parts: sweeps.SweepOverrides, choices: dict[str, str], file: Path | None) -> Path:
    settings = read_user_file(file) if file else []
    settings += [setting for override in parts.shared for setting in read_override(override)]
    named = choices.get("hydra.sweep.dir") or dict(settings).get("run.dir")
    folder = RunFolder.named(named and str(named))
    if folder.config.exists() and folder.logs.exists():
        raise ConfigError(f"run.dir={folder.path} holds a single run. Choose another for a sweep.")
    return folder.path


def _defaults(choices: dict[str, str]) -> list[str]:
    """Trials keep their own folders and logs. The user's settings come after these."""
    settings = ["hydra.sweep.subdir=.", "hydra.output_subdir=null", "hydra/job_logging=none"]
    launcher = choices.get("hydra/launcher", "")
    if launcher.startswith("submitit") and not importlib.util.find_spec("submitit"):
        raise ConfigError(
            f"hydra/launcher={launcher} needs an extra. Run `pip install '.[submitit]'` in "
            "offbeat's source folder."
        )
    if launcher == "submitit_slurm":
        settings += [f"hydra.launcher.max_num_timeout={_REQUEUES}"]
        settings += ["hydra.launcher.signal_delay_s=300", "hydra.launcher.stderr_to_stdout=true"]
    if choices.get("hydra/sweeper") == "optuna":
        settings.append("hydra.sweeper.direction=maximize")
    return settings


def _grid(swept: list[str]) -> list[list[str]]:
    parsed, count = OverridesParser.create().parse_overrides(swept), 1
    for item in parsed:
        if not item.is_discrete_sweep():
            raise ConfigError(f"{item.input_line} needs a sweeper, such as hydra/sweeper=optuna.")
        count *= sum(1 for _ in zip(item.sweep_iterator(), range(MAX_TRIALS + 1), strict=False))
    if not 0 < count <= MAX_TRIALS:
        raise ConfigError(f"A sweep may have from 1 to {MAX_TRIALS:,} trials.")
    (batch,) = BasicSweeper.split_arguments(parsed, None)
    return [[sweeps.from_hydra(item) for item in values] for values in batch]


def _check(trial: Trial, shared: list[str], file: Path | None) -> tuple[Trial, Config]:
    """So that a mistake in the last trial shows before the first one runs."""
    try:
        config, _ = settle(compose([*shared, *trial.overrides, f"run.dir={trial.run_dir}"], file))
        folder = RunFolder(Path(trial.run_dir))
        folder.check_usable()
        resume.check_config(folder, config)
        check_model(config, folder, is_submitting=True)
    except OffbeatError as error:
        raise type(error)(f"In the trial {' '.join(trial.overrides)}: {error}") from None
    return trial, config


def _quoted(path: Path) -> str:
    return QuotedString(str(path), Quote.single).with_quotes()
