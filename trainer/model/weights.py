"""Move one rank's parameters from and to Hugging Face tensors."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from safetensors import safe_open
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import locate_tensors, tensor_shapes
from offbeat.trainer.model.gpt import PolicyModel
from offbeat.trainer.model.mapping import bind


class StageWeights:
    def __init__(self, module: PolicyModel, model: Architecture) -> None:
        self._model = model
        self._group = parallel_state.get_tensor_model_parallel_group()
        first_layer = module.decoder.layers[0].layer_number - 1
        self._bound = [(p, bind(name, model, first_layer)) for name, p in module.named_parameters()]
        for parameter, binding in self._bound:
            # Megatron marks split parameters only when it initialises them, which we skip.
            # Without the mark, the gradient norm leaves out all shards but the first.
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
            if binding.layout.dim is not None:
                parameter.tensor_model_parallel, parameter.partition_dim = True, binding.layout.dim

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        paths = locate_tensors(folder, self._model)
        files = {path: safe_open(path, "pt") for path in set(paths.values())}
        for parameter, binding in self._bound:
            parts = [files[paths[name]].get_slice(name) for name in binding.hf_names]
            rank, size = self._group.rank(), self._group.size()
            parameter.copy_(binding.layout.shard(parts, self._model, rank, size))

    def shapes(self) -> dict[str, list[int]]:
        """What `gather` gives, in order."""
        shapes = tensor_shapes(self._model)
        return {n: shapes[n] for _, b in self._bound if not b.is_copy for n in b.hf_names}

    def gather(
        self, read: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> Iterator[tuple[str, Tensor]]:
        """This stage's whole tensors, one parameter at a time. They may be views of live weights.

        Every tensor-parallel rank must iterate to the end. Only the first is given anything.
        """
        leader = dist.get_global_rank(self._group, 0)
        is_leader = self._group.rank() == 0
        for parameter, binding in self._bound:
            if binding.is_copy:
                continue
            shards = [read(parameter)]
            if binding.layout.dim is not None and self._group.size() > 1:
                mine = shards[0]
                shards = [torch.empty_like(mine) for _ in range(self._group.size() * is_leader)]
                dist.gather(mine, shards or None, leader, self._group)
            if is_leader:
                joined = binding.layout.join(shards, self._model)
                yield from zip(binding.hf_names, joined, strict=True)
