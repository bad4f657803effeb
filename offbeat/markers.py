"""Checks that `offbeat eval`, `improve` or `serve` may resume in a folder.

Each keeps a JSON marker file there, with the folder's format and digests of the command's inputs.
"""

from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from offbeat.configs.errors import ConfigError, DataError
from offbeat.runtime.files import read_json

T = TypeVar("T")


class _Format(Struct):
    format: int


def read_marker(path: Path, kind: type[T], format_version: int) -> T:
    if (found := read_json(path, _Format).format) != format_version:
        raise DataError(f"{path.parent} has format {found}. Upgrade offbeat to read it.")
    return read_json(path, kind)


def changed_digests(stored: dict[str, str], now: dict[str, str]) -> list[str]:
    """Name the inputs whose digests differ. An input with none stored is unchanged."""
    return [name for name, digest in now.items() if stored.get(name, digest) != digest]


def refuse_changes(folder: Path, contents: str, changes: list[str]) -> None:
    if changes:
        raise ConfigError(
            f"run.dir={folder} holds {contents} that can't resume: {'; '.join(changes)}. "
            "Undo that, or choose another folder."
        )
