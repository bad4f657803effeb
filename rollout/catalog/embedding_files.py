"""Fetches the files of a sentence-embedding model, for catalogs and routers."""

import contextlib
import json
from pathlib import Path
from typing import Literal

from offbeat.configs.errors import ConfigError
from offbeat.configs.paths import asking_hub, user_path

EMBEDDING_FILES = ("config.json", "tokenizer.json", "model.safetensors")
_POOLING_FILE = "1_Pooling/config.json"


def fetch_embedding(name: str) -> Path:
    """The folder of a local or hub model. A cached one is kept, as its vectors may be in use."""
    folder = user_path(name)
    if not folder.is_dir():
        with asking_hub(f"The embedding model {name}"):
            folder = _download(name)
    for file in EMBEDDING_FILES:
        if not (folder / file).is_file():
            raise ConfigError(f"The embedding model {name} has no {file}.")
    return folder.absolute()


def pooling_of(folder: Path) -> Literal["cls", "mean"]:
    path = folder / _POOLING_FILE
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    is_cls = settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls"
    return "cls" if is_cls else "mean"


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    cached = [try_to_load_from_cache(name, file) for file in EMBEDDING_FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    with contextlib.suppress(RemoteEntryNotFoundError):
        hf_hub_download(name, _POOLING_FILE)
    return Path([hf_hub_download(name, file) for file in EMBEDDING_FILES][-1]).parent
