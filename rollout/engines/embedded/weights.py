"""Load new weights into the embedded model, and hash them, under the names of a checkpoint."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from offbeat.rollout.engines.embedded.model import ROUTING_BIAS, CachedModel


class Group(Protocol):
    def broadcast(self, buffer: Tensor) -> None: ...
    def close(self) -> None: ...


# Takes the name, the address of the store, our rank, the size and the backend.
JoinGroup = Callable[[str, tuple[str, int], int, int, str], Group]


class Weights:
    """Methods raise ValueError for a request that is wrong."""

    def __init__(self, model: CachedModel, join: JoinGroup) -> None:
        self._model, self._join = model, join
        self._groups: dict[str, Group] = {}
        self._tensors = dict(_as_on_disk(model))

    def join(self, body: dict[str, Any]) -> None:
        name, address = body["group_name"], (body["master_address"], body["master_port"])
        self._groups[name] = self._join(
            name, address, body["rank_offset"], body["world_size"], body.get("backend", "nccl")
        )

    def leave(self, name: str) -> None:
        self._group(name).close()
        del self._groups[name]

    def receive(self, body: dict[str, Any]) -> None:
        if body.get("load_format") != "flattened_bucket":
            raise ValueError("The embedded engine takes load_format=flattened_bucket only.")
        dtypes = [getattr(torch, name) for name in body["dtypes"]]
        layout = list(zip(body["names"], dtypes, body["shapes"], strict=True))
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in layout]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self._model.device)
        self._group(body["group_name"]).broadcast(buffer)
        self._load(
            (name, part.view(dtype).view(shape))
            for (name, dtype, shape), part in zip(layout, buffer.split(sizes), strict=True)
        )

    def load_folder(self, folder: Path) -> None:
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise ValueError(f"{folder} holds no weights.")
        for path in files:
            with safe_open(path, "pt") as file:
                self._load((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118

    def names(self) -> list[str]:
        return list(self._tensors)

    def checksum(self, name: str) -> str:
        """In the dtype that it is sent in, though transformers may keep a router in float32."""
        dtype = torch.float32 if name.endswith(ROUTING_BIAS) else self._model.dtype
        tensor = self._parameter(name).to("cpu", dtype).contiguous()
        return hashlib.sha256(tensor.view(torch.uint8).numpy().data).hexdigest()

    def _group(self, name: str) -> Group:
        if name not in self._groups:
            raise ValueError(f"There is no group {name}.")
        return self._groups[name]

    def _parameter(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ValueError(f"The model has no parameter {name}.")
        return self._tensors[name]

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            target = self._parameter(name)
            if target.shape != tensor.shape:
                raise ValueError(
                    f"{name} has shape {list(target.shape)}, not {list(tensor.shape)}."
                )
            target.copy_(tensor)


def _as_on_disk(model: CachedModel) -> Iterator[tuple[str, Tensor]]:
    """Views of the live weights. In memory, transformers stacks a layer's experts."""
    is_mixtral = model.config.model_type == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    stacked = {"gate_up_proj": (gate, up), "down_proj": (down,)}
    biases = [item for item in model.module.named_buffers() if item[0].endswith(ROUTING_BIAS)]
    for name, tensor in [*model.module.named_parameters(), *biases]:
        name = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
        module, _, leaf = name.rpartition(".")
        if leaf not in stacked:
            yield name, tensor
            continue
        for index, expert in enumerate(tensor):
            for part, view in zip(stacked[leaf], expert.chunk(len(stacked[leaf])), strict=True):
                yield f"{module}.{index}.{part}.weight", view
