"""Compares a sweep's trials, averaged over seeds."""

import statistics
from collections import defaultdict

from msgspec import Struct

from offbeat.configs.errors import RunError
from offbeat.output import aligned
from offbeat.sweep.trial import Trial


class Setting(Struct, frozen=True):
    """The mean score of the trials that differ only in their seed."""

    overrides: dict[str, str]
    score: float | None  # the mean of those that finished
    std: float | None
    finished: int
    trials: int


class SweepOutcome(Struct, frozen=True):
    """The result of a sweep: its trials, and a ranking of the settings that they tried."""

    sweep_dir: str
    settings: list[Setting]  # best first
    trials: list[Trial]
    trouble: str | None  # why Hydra gave up

    @classmethod
    def of(cls, sweep_dir: str, trials: list[Trial], trouble: str | None = None) -> "SweepOutcome":
        trials = sorted(trials, key=lambda trial: trial.overrides)
        alike = defaultdict(list)
        for trial in trials:
            without_seed = tuple(o for o in trial.overrides if not o.startswith("train.seed="))
            alike[without_seed].append(trial)
        settings = []
        for overrides, group in alike.items():
            scores = [trial.score for trial in group if trial.score is not None]
            values = dict(override.partition("=")[::2] for override in overrides)
            mean = statistics.fmean(scores) if scores else None
            std = statistics.stdev(scores) if len(scores) > 1 else None
            settings.append(Setting(values, mean, std, len(scores), len(group)))
        settings.sort(key=lambda setting: (setting.score is None, -(setting.score or 0)))
        return cls(sweep_dir, settings, trials, trouble)

    def describe(self) -> str:
        keys = list(dict.fromkeys(key for setting in self.settings for key in setting.overrides))
        rows = [[*keys, "score", "std", "seeds"]]
        for setting in self.settings:
            values = [" ".join(setting.overrides.get(key, "-").split()) for key in keys]
            numbers = ["-" if n is None else f"{n:.3f}" for n in (setting.score, setting.std)]
            missing = "" if setting.finished == setting.trials else f" of {setting.trials}"
            rows.append([*values, *numbers, f"{setting.finished}{missing}"])
        return "\n".join(["", *aligned(rows), f"\nThe trials are in {self.sweep_dir}"])

    def check(self) -> None:
        unfinished = [trial.run_dir for trial in self.trials if trial.exit_code != 0]
        if unfinished or self.trouble:
            lines = [f"{len(unfinished)} of {len(self.trials)} trials did not finish.", *unfinished]
            lines += [self.trouble] if self.trouble else []
            lines.append(f"The same command with run.dir={self.sweep_dir} resumes them.")
            raise RunError("\n".join(lines))
