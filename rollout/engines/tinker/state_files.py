"""The file that stands for weights at a Tinker service, in a checkpoint or an adapter's folder."""

from pathlib import Path

from msgspec import Struct

from offbeat.runtime.files import read_json, write_json

_FILE = "tinker.json"


class _Pointer(Struct):
    path: str


def write(folder: Path, path: str) -> None:
    write_json(folder / _FILE, _Pointer(path))


def read(folder: Path) -> str:
    """The path that the weights have at the service."""
    return read_json(folder / _FILE, _Pointer).path
