"""The folder that a run writes. docs/run-folder.md describes it."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offbeat import __version__
from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.paths import user_path

FORMAT_VERSION = 1
_MARKER = "run.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = user_path(path).absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "eval.jsonl"
        self.episodes = self.path / "episodes"
        self.logs = self.path / "logs"
        self.model = self.path / "model"
        self.scratch = self.path / "scratch"

    @classmethod
    def named(cls, path: str | None) -> "RunFolder":
        return cls(Path(path or f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}"))

    def check_unused(self) -> None:
        """A folder whose run ended before its first step may be used again."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"run.dir={self.path} is a file.")
        if self.metrics.exists() or self.model.exists():
            raise ConfigError(f"run.dir={self.path} holds a run already. Choose another folder.")
        ours = (self.config, self.evals, self.episodes, self.logs, self.scratch)
        if not (self.path / _MARKER).exists() and (taken := [p for p in ours if p.exists()]):
            raise ConfigError(f"run.dir would overwrite {taken[0]}. Choose another folder.")

    def create(self, config_yaml: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
            for folder in (self.episodes, self.logs):
                folder.mkdir(exist_ok=True)
            self.evals.unlink(missing_ok=True)
            self.config.write_text(config_yaml, encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Can't write run.dir={self.path}: {error.strerror}.") from None

    def _claim(self) -> None:
        import fcntl

        self._marker = (self.path / _MARKER).open("a")  # locked until this process ends
        try:
            fcntl.flock(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"run.dir={self.path} is in use by another run.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        self._marker.truncate(0)
        print(json.dumps({"format": FORMAT_VERSION, "offbeat": __version__}), file=self._marker)
        self._marker.flush()

    def check_readable(self) -> None:
        try:
            version = json.loads((self.path / _MARKER).read_bytes())["format"]
        except (OSError, ValueError, KeyError):
            raise DataError(f"{self.path} is not a run folder: it has no {_MARKER}.") from None
        if version != FORMAT_VERSION:
            raise DataError(f"{self.path} has format {version}. Upgrade offbeat to read it.")

    def log(self, role: str) -> Path:
        return self.logs / f"{role}.log"


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""
    plain = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
    with path.open("a") as file:
        file.write(json.dumps(plain) + "\n")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A last line that a killed run left unfinished is passed over."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError:
                if line.endswith(b"\n"):
                    raise DataError(f"{path}, line {number} is not valid JSON.") from None
