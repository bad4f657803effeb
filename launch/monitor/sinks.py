"""A process that copies a run's metrics and evaluations to TensorBoard, W&B or MLflow.

Usage: python -m offbeat.launch.monitor.sinks KIND RUN STEPS EVALUATIONS
The last two count the lines that a resume has kept. Lines that a sink has had are not sent again.
"""

import json
import re
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from offbeat.configs.schema import Config
from offbeat.launch.monitor.metric_export import END_FILE
from offbeat.launch.storage.config_file import saved_config, shown_config
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.files import read_json, write_json

_POLL_S = 0.5


class Sink(Protocol):
    """A service or library that takes metrics."""

    id: str  # by which a resumed run finds its own again

    def send(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class _Sent(Struct):
    """What a sink has had so far. It is stored, so that a resume sends nothing twice."""

    id: str = ""
    lines: tuple[int, int] = (0, 0)  # of metrics, and of evaluations


class TensorBoard:
    """Writes event files into the run folder."""

    def __init__(self, config: Config, folder: RunFolder, sent: _Sent) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.id = ""
        self._writer = EventFileWriter(str(folder.sinks / "tensorboard"))
        # TensorBoard then hides what an earlier start wrote beyond the checkpoint.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(
            Event(wall_time=time.time(), step=sent.lines[0] + 1, session_log=restart)
        )

    def send(self, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._writer.add_event(
            Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
        )
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to a W&B run, which a resume continues."""

    def __init__(self, config: Config, folder: RunFolder, sent: _Sent) -> None:
        import wandb

        self.id = sent.id or secrets.token_hex(6)
        # What it would record of this process and this machine says nothing about the run.
        settings = wandb.Settings(
            console="off", x_disable_stats=True, x_disable_meta=True, x_save_requirements=False
        )
        self._run = wandb.init(
            project=config.log.project,
            name=folder.path.name,
            id=self.id,
            resume="allow",
            dir=folder.sinks,
            config=shown_config(folder),
            settings=settings,
        )
        self._run.define_metric("*", step_metric="step")  # its own steps may never go back

    def send(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


class MLflow:
    """Logs to an MLflow run, which a resume continues."""

    def __init__(self, config: Config, folder: RunFolder, sent: _Sent) -> None:
        import mlflow

        self._mlflow = mlflow
        mlflow.set_experiment(config.log.project)
        self.id = mlflow.start_run(sent.id or None, run_name=folder.path.name).info.run_id
        if not sent.id:  # it refuses to change a parameter
            mlflow.log_params(shown_config(folder))

    def send(self, step: int, values: dict[str, float]) -> None:
        self._mlflow.log_metrics({self._name(name): v for name, v in values.items()}, step)

    def close(self) -> None:
        self._mlflow.end_run()

    @staticmethod
    def _name(name: str) -> str:
        """A metric's name in the form that MLflow takes, which is that of a plain relative path."""
        parts = re.sub(r"[^\w/ -]", "_", name.replace("@", "_at_")).split("/")
        return "/".join(filter(None, parts))[:250]


_SINKS: dict[str, Callable[[Config, RunFolder, _Sent], Sink]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


class _Tail:
    """Reads the complete lines that have been added to a growing file."""

    def __init__(self, path: Path, skipped: int) -> None:
        self.count, self._path, self._skipped, self._offset = 0, path, skipped, 0

    def read(self) -> list[dict[str, Any]]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\n")[0]
        self._offset += len(whole) + bool(whole)
        lines = [line for line in whole.splitlines() if line.strip()]
        first, self.count = max(0, self._skipped - self.count), self.count + len(lines)
        return [*map(json.loads, lines[first:])]


def _numbers(line: dict[str, Any], prefix: str = "") -> dict[str, float]:
    return {prefix + name: value for name, value in line.items() if isinstance(value, int | float)}


def export(kind: str, folder: RunFolder, kept: tuple[int, int]) -> None:
    memory = folder.sinks / f"{kind}.json"
    sent = read_json(memory, _Sent) if memory.exists() else _Sent()
    sent.lines = min(sent.lines[0], kept[0]), min(sent.lines[1], kept[1])
    write_json(memory, sent)
    sink = _SINKS[kind](saved_config(folder), folder, sent)
    steps, evaluations = _Tail(folder.metrics, sent.lines[0]), _Tail(folder.evals, sent.lines[1])
    is_last = False
    while not is_last:
        is_last = (folder.sinks / END_FILE).exists()
        for line in steps.read():
            sink.send(line.pop("step"), _numbers(line))
        for line in evaluations.read():
            sink.send(line.pop("version"), _numbers(line, f"eval/{line['set']}/"))
        if (now := _Sent(sink.id, (steps.count, evaluations.count))) != sent:
            write_json(memory, sent := now)
        time.sleep(0 if is_last else _POLL_S)
    sink.close()


if __name__ == "__main__":
    export(sys.argv[1], RunFolder(Path(sys.argv[2])), (int(sys.argv[3]), int(sys.argv[4])))
