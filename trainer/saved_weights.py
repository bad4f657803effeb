"""Read a checkpoint's weights as Hugging Face tensors, in one process and without Megatron."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.mapping import bind

OPTIMIZER_PREFIX = "optimizer.state."


class UnreadableCheckpoint(Exception):
    pass


def first_cause(error: BaseException) -> str:
    """torch's own message holds a traceback for each rank."""
    if isinstance(error, dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))
    return str(getattr(error, "strerror", None) or error).partition("\n")[0] or repr(error)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError):  # a peer has died, or memory has run out
        raise
    except (dcp.CheckpointException, Exception) as error:  # damage shows as any other type
        raise UnreadableCheckpoint(first_cause(error)) from None


class _Reader(dcp.FileSystemReader):
    """Reads the index once, and not again for each tensor."""

    _index: Any = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        self._index = self._index or super().read_metadata(*args, **kwargs)
        return self._index


def saved_weights(
    folder: Path, model: Architecture, targets: Sequence[str] = ()
) -> Iterator[tuple[str, Tensor]]:
    """One parameter at a time. With LoRA, these are the adapters of the projections `targets`."""
    reader = _Reader(folder)
    with reading():
        entries = reader.read_metadata().state_dict_metadata
    for key, entry in sorted(entries.items()):
        if key.startswith(OPTIMIZER_PREFIX):
            continue
        whole = torch.empty(entry.size)
        with reading(), warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load({key: whole}, storage_reader=reader, no_dist=True)
        yield from bind(key, model, targets).join(whole[None], model)
