"""Load new weights into the embedded model, and hash them under SGLang's parameter names."""

import hashlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from offbeat.rollout.engines.embedded.model import CachedModel

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_VOCAB_MULTIPLE = 64  # SGLang pads its vocabulary with zero rows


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
        fused_into = {part: fused for fused, parts in _FUSED.items() for part in parts}
        split = (name.split(".") for name in self._model.parameters)
        return list({".".join(fused_into.get(word, word) for word in words) for words in split})

    def checksum(self, name: str) -> str:
        module = name.split(".")[-2]
        digest = hashlib.sha256()
        for part in _FUSED.get(module, (module,)):
            digest.update(
                self._parameter(name.replace(module, part)).cpu().view(torch.uint8).numpy().data
            )
        if module in ("embed_tokens", "lm_head"):
            rows = self._parameter(name)
            digest.update(bytes(-len(rows) % _VOCAB_MULTIPLE * rows[0].nbytes))
        return digest.hexdigest()

    def _group(self, name: str) -> Group:
        if name not in self._groups:
            raise ValueError(f"There is no group {name}.")
        return self._groups[name]

    def _parameter(self, name: str) -> Tensor:
        if name not in self._model.parameters:
            raise ValueError(f"The model has no parameter {name}.")
        return self._model.parameters[name]

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            target = self._parameter(name)
            if target.shape != tensor.shape:
                raise ValueError(
                    f"{name} has shape {list(target.shape)}, not {list(tensor.shape)}."
                )
            target.copy_(tensor)
