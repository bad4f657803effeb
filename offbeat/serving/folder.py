"""A server's folder. docs/tinker.md describes it."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.hiding import hidden
from offbeat.configs.schema import Config
from offbeat.launch.storage.config_file import digest
from offbeat.launch.storage.digests import of_weights
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.files import read_json, write_json
from offbeat.serving.base_model import BaseModel
from offbeat.trainer.model.checkpoint import tensor_shapes

FORMAT_VERSION = 1
_MARKER, SAVED = "serve.json", "saved"


class _Marker(Struct):
    format: int
    model: str = ""
    shapes: dict[str, Any] = {}
    weights: str = ""  # their digest


def folder_for(config: Config) -> RunFolder:
    """By default the same for each start with one model, so that its checkpoints are found."""
    name = Path(config.serve.model_name or config.model.path or "").name
    return RunFolder(Path(config.run.dir or "runs/serve-" + re.sub(r"[^\w.-]", "_", name)))


def check_usable(folder: RunFolder) -> None:
    if (folder.path / _MARKER).exists():
        return
    if folder.is_marked or (folder.path / SAVED).exists():
        raise ConfigError(f"run.dir={folder.path} holds something else. Choose another folder.")
    folder.check_usable()


def prepare(base: BaseModel) -> None:
    """An adapter means nothing on another base model, so a folder keeps to the first one."""
    folder, path = base.job.folder, base.job.folder.path / _MARKER
    shapes = {name: list(shape) for name, shape in tensor_shapes(base.job.architecture).items()}
    name = hidden(base.name)
    name += "" if name == base.name else f" ({digest(base.name, _MARKER)})"
    ours = _Marker(
        FORMAT_VERSION, name, shapes, of_weights(base.job.model_dir, base.job.architecture)
    )
    if path.exists():
        found = read_json(path, _Marker)
        if found.format != FORMAT_VERSION:
            raise DataError(f"{folder.path} has format {found.format}. Upgrade offbeat to read it.")
        found.model = name if found.model == base.name else found.model
        found.weights = found.weights or ours.weights
        if found != ours and any((folder.path / SAVED).glob("*")):
            raise ConfigError(
                f"{folder.path} holds checkpoints of another model, which was served as "
                f"{found.model}. Choose another run.dir. If it is the same model under a new "
                "path, give that name as serve.model_name."
            )
    write_json(path, ours)
    for part in (folder.logs, folder.scratch):
        part.mkdir(exist_ok=True)
