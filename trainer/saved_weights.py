"""Read a checkpoint's weights as Hugging Face tensors, in one process and without Megatron."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.mapping import bind

OPTIMIZER_PREFIX = "optimizer.state."


class _Reader(dcp.FileSystemReader):
    """Reads the index once, and not again for each tensor."""

    _index: Any = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        self._index = self._index or super().read_metadata(*args, **kwargs)
        return self._index


def saved_weights(folder: Path, model: Architecture) -> Iterator[tuple[str, Tensor]]:
    """One parameter at a time. A whole tensor is laid out as it is on a single rank."""
    reader = _Reader(folder)
    for key, entry in sorted(reader.read_metadata().state_dict_metadata.items()):
        if key.startswith(OPTIMIZER_PREFIX):
            continue
        whole = torch.empty(entry.size)
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load({key: whole}, storage_reader=reader, no_dist=True)
        binding = bind(key, model, first_layer=0)
        yield from zip(binding.hf_names, binding.layout.join([whole], model), strict=True)
