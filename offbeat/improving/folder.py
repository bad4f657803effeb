"""The folder of `offbeat improve`. A stage counts as finished once its file exists."""

import shutil
from pathlib import Path

from msgspec import Struct

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch.storage.config_file import write_config
from offbeat.launch.storage.resume import changed_keys
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.markers import changed_digests, read_marker, refuse_changes
from offbeat.output import Say
from offbeat.runtime.files import write_json
from offbeat.runtime.version import __version__

FORMAT_VERSION = 1


class _RoundsMarker(Struct):
    format: int
    offbeat: str = ""
    tasks: str = ""  # their fingerprint
    model: dict[str, str] = {}  # digests of the baseline's weights and tokenizer
    code: str = ""  # a digest of the user's adapter


class RoundsFolder:
    """The paths of an improvement's files, and the checks that it can resume."""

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

    def read_marker(self) -> _RoundsMarker:
        return read_marker(self.marker, _RoundsMarker, FORMAT_VERSION)

    def check(self, config: Config, fingerprint: str) -> None:
        """Refuse another config or other tasks, unless no feedback has been paid for yet."""
        if not self.marker.exists():
            if self.run.is_marked:
                raise ConfigError(f"run.dir={self.path} holds a training run. Choose another.")
            self.run.check_usable(self.feedback, self.stage, self.rounds, self.test)
        elif self.feedback.exists():
            edited = [] if self.read_marker().tasks == fingerprint else ["the tasks changed"]
            refuse_changes(self.path, "rounds", changed_keys(self.run, config) or edited)

    def open(
        self, config: Config, fingerprint: str, model: dict[str, str], code: str, say: Say
    ) -> None:
        """Prepare the folder. Another `model` digest is refused, but mended `code` only warns."""
        self.check(config, fingerprint)
        if self.feedback.exists():
            before = self.read_marker()
            if changed := changed_digests(before.model, model):
                refuse_changes(self.path, "rounds", [f"{' and '.join(changed)} changed"])
            if before.code not in ("", code):
                say(
                    f"warning improve.adapter={config.improve.adapter} has changed. The feedback "
                    "that was paid for is kept, so use another run.dir if it now scores otherwise."
                )
        marker = _RoundsMarker(FORMAT_VERSION, __version__, fingerprint, model, code)
        write_json(self.marker, marker)
        write_config(self.run, config)
        self.run.logs.mkdir(exist_ok=True)
        if not self.feedback.exists():
            shutil.rmtree(self.rounds, ignore_errors=True)
            self.test.unlink(missing_ok=True)
