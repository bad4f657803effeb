"""The folder of an evaluation. docs/evaluation.md describes it."""

import json
import shutil
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from offbeat import __version__
from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.schema import Config
from offbeat.launch.storage.config_file import write_config
from offbeat.launch.storage.resume import changed_keys
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.rollout import files_read
from offbeat.rollout.named_code import code_home
from offbeat.rollout.records import GroupSummary
from offbeat.runtime.files import cut_torn_line, read_json, write_whole, writing

FORMAT_VERSION = 1
ROWS = "the rows"
_MOST_NAMED = 10

Json = dict[str, Any]


class Attempt(Struct, frozen=True):
    """An episode, for reading."""

    prompt_tokens: int
    result: Any
    trajectories: dict[str, list[Json]]
    sequences: list[tuple[str, list[tuple[str, bool]]]]  # a role, and texts that train or don't


class Outcome(Struct, frozen=True):
    """One task's episodes. `attempts` lines up with those of `summary`."""

    set: str
    index: int  # in its set
    summary: GroupSummary
    attempts: list[Attempt]


class _Marker(Struct):
    inputs: dict[str, str] = {}


class Store:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.marker = folder.path / "evaluation.json"
        self.outcomes = folder.path / "episodes.jsonl"
        self.transcripts = folder.path / "transcripts.txt"

    def check_usable(self) -> None:
        if self.marker.exists():
            return
        if self.folder.is_marked:
            raise ConfigError(
                f"run.dir={self.folder.path} holds a training run. To evaluate that, give it as "
                "model.path, and choose another run.dir."
            )
        self.folder.check_usable(self.outcomes, self.transcripts)

    def open(self, config: Config, inputs: dict[str, str]) -> None:
        """`inputs` are digests of what the config names only by path."""
        if self.outcomes.exists():
            self._check_same(config, inputs)
            cut_torn_line(self.outcomes)
        else:
            shutil.rmtree(self.folder.files_read, ignore_errors=True)
        self.folder.files_read.mkdir(exist_ok=True)
        marker = {"format": FORMAT_VERSION, "offbeat": __version__, "inputs": inputs}
        write_whole(self.marker, json.dumps(marker).encode() + b"\n")
        write_config(self.folder, config)
        self.folder.result.unlink(missing_ok=True)
        self.folder.logs.mkdir(exist_ok=True)

    def rows_digest(self) -> str:
        return read_json(self.marker, _Marker).inputs.get(ROWS, str(self.marker))

    def add(self, outcome: Outcome) -> None:
        with writing(self.outcomes), self.outcomes.open("ab") as file:
            file.write(msgspec.json.encode(outcome) + b"\n")

    def read(self) -> Iterator[Outcome]:
        """The latest outcome of each task, in the tasks' order. One is in memory at a time."""
        if not self.outcomes.exists():
            return
        decode, offsets, offset = msgspec.json.Decoder(Outcome).decode, {}, 0
        with self.outcomes.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        outcome = decode(line)
                        offsets[outcome.set, outcome.index] = offset
                except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                    if not line.endswith(b"\n"):  # the evaluation is live, or was killed
                        break
                    raise DataError(
                        f"{self.outcomes}, line {number} is damaged: {error}. Remove the line."
                    ) from None
                offset += len(line)
            for task in sorted(offsets):
                file.seek(offsets[task])
                yield decode(file.readline())

    def _check_same(self, config: Config, inputs: dict[str, str]) -> None:
        try:
            marker = json.loads(self.marker.read_bytes())
            if marker["format"] != FORMAT_VERSION:
                raise DataError(f"{self.folder.path} has a newer format. Upgrade offbeat.")
            names = [k for k, value in inputs.items() if marker["inputs"].get(k, value) != value]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"Can't read {self.marker}: {error!r}") from None
        files = files_read.changed(self.folder.path, code_home(config))
        edited = [f"{name} changed" for name in [*names, *files][:_MOST_NAMED]]
        if changes := changed_keys(self.folder, config) or edited:
            raise ConfigError(
                f"run.dir={self.folder.path} holds an evaluation that can't resume: "
                f"{'; '.join(changes)}. Undo that, or choose another folder."
            )
