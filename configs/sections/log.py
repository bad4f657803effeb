"""The `log` section: where metrics are exported."""

from typing import Literal

from msgspec import field

from offbeat.configs.sections.base import Section, Text


class LogConfig(Section, frozen=True):
    sinks: list[Literal["tensorboard", "wandb", "mlflow"]] = field(default_factory=list)
    """Any of `tensorboard`, `wandb` and `mlflow`, which [get the metrics
    too](watching.md#tensorboard-wb-and-mlflow)."""
    project: Text = "offbeat"
    """The W&B project, and the MLflow experiment."""
