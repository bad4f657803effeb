"""Under backend=tinker, a folder of weights holds only the path that they have at the service."""

import json
from pathlib import Path

from offbeat.launch.storage.checkpoints import damaged
from offbeat.runtime.files import write_whole

_FILE = "tinker.json"
STATES_FILE = "tinker-states.txt"  # in checkpoints/: the states that this run may delete


def write(folder: Path, path: str) -> None:
    write_whole(folder / _FILE, json.dumps({"path": path}).encode() + b"\n")


def read(folder: Path) -> str:
    try:
        return str(json.loads((folder / _FILE).read_bytes())["path"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder, error) from None
