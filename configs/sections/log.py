"""The `log` section of the config."""

from typing import Literal

from msgspec import field

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.base import MayChangeSection, Text, changed


class LogConfig(MayChangeSection, frozen=True):
    """The trackers that get the run's metrics, besides the run folder."""

    sinks: list[Literal["tensorboard", "wandb", "mlflow"]] = field(default_factory=list)
    """The trackers that [also get the metrics](watching.md#tensorboard-wb-and-mlflow): a list of
    some of `tensorboard`, `wandb` and `mlflow`."""
    project: Text = "offbeat"
    """The name of the W&B project, and of the MLflow experiment."""

    def check(self) -> None:
        if changed(self, "project") and not {"wandb", "mlflow"} & {*self.sinks}:
            raise ConfigError("log.project has no effect. Add log.sinks=[wandb] or [mlflow].")
