"""Write tensors as the sharded safetensors of a Hugging Face model folder."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from offbeat.configs.errors import RunError
from offbeat.weight_sync.buckets import in_buckets

_SHARD_ELEMENTS = 1 << 29


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, stage: int) -> dict[str, str]:
    """Returns each tensor's file name. Only one shard is held at a time, in host memory."""
    files: dict[str, str] = {}
    on_host = ((name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in tensors)
    for index, shard in enumerate(in_buckets(on_host, Tensor.size, _SHARD_ELEMENTS)):
        path = folder / f"model-{stage:03}-{index:05}.safetensors"
        try:
            save_file(shard, path, {"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"Can't write {path}: {error}") from None
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        files |= dict.fromkeys(shard, path.name)
    return files
