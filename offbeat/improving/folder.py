"""The folder of `offbeat improve`. A stage is finished once its file is there."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from offbeat import __version__
from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.schema import Config
from offbeat.launch.storage.config_file import write_config
from offbeat.launch.storage.resume import changed_keys
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.files import read_json, write_json

FORMAT_VERSION = 1

T = TypeVar("T")


class _Marker(Struct):
    format: int
    offbeat: str = ""
    tasks: str = ""  # their fingerprint
    model: dict[str, str] = {}  # digests of the baseline's weights and tokenizer
    code: str = ""  # a digest of the user's adapter


class Folder:
    def __init__(self, path: Path) -> None:
        self.run = RunFolder(path)
        self.path = self.run.path
        self.marker = self.path / "improvement.json"
        self.feedback = self.path / "feedback.jsonl"
        self.stage = self.path / "stage.txt"
        self.rounds = self.path / "rounds"
        self.test = self.path / "test.json"

    def round(self, number: int) -> Path:
        return self.rounds / f"{number:03}"

    def verdict(self, number: int) -> Path:
        return self.round(number) / "round.json"

    def world(self, number: int) -> Path:
        return self.round(number) / "world.safetensors"

    def policy(self, number: int) -> Path:
        return self.round(number) / "model"

    def read_marker(self) -> _Marker:
        if (marker := read_json(self.marker, _Marker)).format != FORMAT_VERSION:
            raise DataError(f"{self.path} has format {marker.format}. Upgrade offbeat to read it.")
        return marker

    def check(self, config: Config, fingerprint: str) -> None:
        """A run that has paid for nothing may change in any way."""
        if not self.marker.exists():
            if self.run.is_marked:
                raise ConfigError(f"run.dir={self.path} holds a training run. Choose another.")
            self.run.check_usable(self.feedback, self.stage, self.rounds, self.test)
        elif self.feedback.exists():
            edited = [] if self.read_marker().tasks == fingerprint else ["the tasks changed"]
            if changes := changed_keys(self.run, config) or edited:
                raise ConfigError(
                    f"run.dir={self.path} holds rounds that can't resume: {'; '.join(changes)}. "
                    "Undo that, or choose another folder."
                )

    def open(
        self,
        config: Config,
        fingerprint: str,
        model: dict[str, str],
        code: str,
        say: Callable[[str], None],
    ) -> None:
        """`model` and `code` are digests. An adapter may be mended, so its change is only named."""
        self.check(config, fingerprint)
        if self.feedback.exists():
            before = self.read_marker()
            if changed := [
                name for name, now in model.items() if before.model.get(name, now) != now
            ]:
                raise ConfigError(
                    f"run.dir={self.path} holds rounds that can't resume: {' and '.join(changed)} "
                    "changed. Undo that, or choose another folder."
                )
            if before.code not in ("", code):
                say(
                    f"warning improve.adapter={config.improve.adapter} has changed. The feedback "
                    "that was paid for is kept, so use another run.dir if it now scores otherwise."
                )
        write_json(self.marker, _Marker(FORMAT_VERSION, __version__, fingerprint, model, code))
        write_config(self.run, config)
        self.run.logs.mkdir(exist_ok=True)
        if not self.feedback.exists():
            shutil.rmtree(self.rounds, ignore_errors=True)
            self.test.unlink(missing_ok=True)


def once(path: Path, kind: type[T], compute: Callable[[], T]) -> T:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        return write_json(path, compute())
    return read_json(path, kind)
