"""layout.json, which records the devices and process counts of a run's last start."""

import msgspec
from msgspec import Struct

from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.files import write_json


class Layout(Struct, frozen=True):
    """The parts of a placement that the config leaves open."""

    device: str  # "cpu" or "cuda"
    dp: int
    engines: int
    shares_gpus: bool
    actors: int = 1


def write_layout(folder: RunFolder, layout: Layout) -> None:
    write_json(folder.layout, layout)


def read_layout(folder: RunFolder) -> Layout | None:
    try:
        return msgspec.json.decode(folder.layout.read_bytes(), type=Layout)
    except (OSError, msgspec.DecodeError):
        return None
