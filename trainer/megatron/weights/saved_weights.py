"""Read a checkpoint's weights as Hugging Face tensors, in one process and without Megatron."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from offbeat.trainer.megatron.weights.mapping import bind
from offbeat.trainer.megatron.weights.saved_tensors import SavedTensors
from offbeat.trainer.model.architecture import Architecture

OPTIMIZER_PREFIX = "optimizer.state."


def saved_weights(
    folder: Path, model: Architecture, targets: Sequence[str] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights one at a time, or with LoRA the adapters of the projections `targets`."""
    saved = SavedTensors(folder)
    for key in saved:
        if not key.startswith(OPTIMIZER_PREFIX):
            whole = torch.zeros(saved.shape(key))
            saved.read(key, [0] * whole.ndim, whole)
            yield from bind(key, model, targets).join(whole[None], model)
