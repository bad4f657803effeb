"""Write tensors as the sharded safetensors of a Hugging Face model folder."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from offbeat.configs.errors import RunError


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise RunError(f"Can't write {path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def write_shards(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, stage: int, max_bytes: int = 512 << 20
) -> dict[str, str]:
    """Write a stage's tensors, and give each one's file name. Only one shard is held at a time."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    numbers, room = itertools.count(), max_bytes

    def save() -> None:
        path = folder / f"model-{stage:03}-{next(numbers):05}.safetensors"
        save_tensors(shard, path, {"format": "pt"})
        files.update(dict.fromkeys(shard, path.name))
        shard.clear()

    for name, tensor in tensors:
        if shard and tensor.nbytes > room:
            save()
            room = max_bytes
        room -= tensor.nbytes
        # A shard that outlasts this turn needs copies: a view would keep its whole source alive.
        shard[name] = tensor.contiguous().to("cpu", copy=room > 0)
        del tensor  # before the next is gathered
        if room <= 0:
            save()
            room = max_bytes
    if shard:
        save()
    return files
