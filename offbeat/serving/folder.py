"""Prepares the folder in which a server keeps its checkpoints. docs/tinker.md describes it."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from offbeat.configs.errors import ConfigError
from offbeat.configs.hiding import hidden
from offbeat.configs.schema import Config
from offbeat.launch.storage.config_file import digest
from offbeat.launch.storage.digests import of_weights
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.markers import read_marker
from offbeat.runtime.files import write_json
from offbeat.serving.base_model import BaseModel
from offbeat.trainer.model.checkpoint import tensor_shapes

FORMAT_VERSION = 1
_MARKER, SAVED = "serve.json", "saved"


class _ServerMarker(Struct):
    format: int
    model: str = ""
    shapes: dict[str, Any] = {}
    weights: str = ""  # their digest


def folder_for(config: Config) -> RunFolder:
    """The server's folder. The default follows the model's name, so a restart finds checkpoints."""
    name = Path(config.serve.model_name or config.model.path or "").name
    return RunFolder(Path(config.run.dir or "runs/serve-" + re.sub(r"[^\w.-]", "_", name)))


def check_usable(folder: RunFolder) -> None:
    if (folder.path / _MARKER).exists():
        return
    if folder.is_marked or (folder.path / SAVED).exists():
        raise ConfigError(f"run.dir={folder.path} holds something else. Choose another folder.")
    folder.check_usable()


def prepare(base: BaseModel) -> None:
    """Mark the folder as this base model's. Adapters that were saved for another are refused."""
    folder, path = base.job.folder, base.job.folder.path / _MARKER
    shapes = {name: list(shape) for name, shape in tensor_shapes(base.job.architecture).items()}
    name = hidden(base.name)
    name += "" if name == base.name else f" ({digest(base.name, _MARKER)})"
    weights = of_weights(base.job.model_dir, base.job.architecture)
    ours = _ServerMarker(FORMAT_VERSION, name, shapes, weights)
    if path.exists():
        found = read_marker(path, _ServerMarker, FORMAT_VERSION)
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
