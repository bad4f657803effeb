"""Move one rank's parameters from and to Hugging Face tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from offbeat.configs.schema import LoraConfig
from offbeat.trainer.model.adapters import adapter_shapes, adapter_targets
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import tensor_shapes
from offbeat.trainer.model.gpt import PolicyModel
from offbeat.trainer.model.mapping import Binding, bind, key_of
from offbeat.trainer.model.source import SourceWeights


@dataclass(frozen=True)
class _Outgoing:
    binding: Binding
    tensor: Tensor  # for another rank's expert, the one that has its place on this rank
    expert_rank: int


class StageWeights:
    """What is trained, saved and sent is all of the model, or with LoRA, its adapters."""

    def __init__(
        self, chunks: Sequence[PolicyModel], model: Architecture, lora: LoraConfig
    ) -> None:
        self._model = model
        self._tp = parallel_state.get_tensor_model_parallel_group()
        self._ep = parallel_state.get_expert_model_parallel_group()
        self._shapes = adapter_shapes(model, lora) if lora.rank else tensor_shapes(model)
        targets = adapter_targets(model, lora)
        per_rank = model.experts.count // self._ep.size() if model.experts else 0
        self._base: list[tuple[Tensor, Binding]] = []
        self.trained: list[tuple[Tensor, Binding]] = []
        self._outgoing: list[_Outgoing] = []
        for chunk in chunks:
            for name, tensor in chunk.named_weights():
                key = key_of(name, chunk.first_layer, self._ep.rank() * per_rank)
                binding, is_adapter = bind(key, model, targets), ".adapter." in key
                _mark(tensor, binding)
                if not is_adapter:
                    self._base.append((tensor, binding))
                if is_adapter != bool(lora.rank):
                    continue
                self.trained.append((tensor, binding))
                for rank in range(self._ep.size() if binding.is_expert else not binding.is_copy):
                    theirs = bind(key_of(name, chunk.first_layer, rank * per_rank), model, targets)
                    self._outgoing.append(_Outgoing(theirs, tensor, rank))
        order = {name: place for place, name in enumerate(self._shapes)}
        self._outgoing.sort(key=lambda out: order[next(filter(None, out.binding.hf_names))])

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        source = SourceWeights(folder, self._model)
        for tensor, binding in self._base:
            parts = [source.part(name) for name in binding.hf_names if name]
            place = (self._tp.rank(), self._tp.size()) if binding.is_split else (0, 1)
            tensor.copy_(binding.layout.shard(parts, self._model, *place))

    def shapes(self) -> dict[str, list[int]]:
        """What `gather` gives, in order."""
        return {n: self._shapes[n] for out in self._outgoing for n in out.binding.hf_names if n}

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """This stage's whole tensors, one parameter at a time. They may be views of live weights.

        Every rank of the stage must iterate to the end. Only the first is given anything.
        """
        has_dense = parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
        has_experts = parallel_state.get_expert_data_parallel_rank() == 0
        for out in self._outgoing:
            shards = None
            if out.binding.is_expert and has_experts:
                shards = self._from_expert_rank(out.tensor.detach(), out.expert_rank)
            elif not out.binding.is_expert and has_dense:
                shards = self._from_tensor_ranks(out.tensor.detach(), out.binding.is_split)
            if shards is not None:
                yield from out.binding.join(shards, self._model)

    def _from_tensor_ranks(self, mine: Tensor, is_split: bool) -> Tensor | None:
        is_first = self._tp.rank() == 0
        if not is_split or self._tp.size() == 1:
            return mine[None] if is_first else None
        shards = mine.new_empty(self._tp.size(), *mine.shape) if is_first else None
        dist.gather(mine, None if shards is None else [*shards], group=self._tp, group_dst=0)
        return shards

    def _from_expert_rank(self, mine: Tensor, owner: int) -> Tensor | None:
        tensor = mine if owner == self._ep.rank() else torch.empty_like(mine)
        if owner > 0:  # a plain send would cost the first rank a communicator for each other one
            dist.broadcast(tensor, group=self._ep, group_src=owner)
        return tensor[None] if self._ep.rank() == 0 else None


def _mark(parameter: Tensor, binding: Binding) -> None:
    """Tell Megatron how to reduce a gradient, and which ranks' copies count in the norm.

    It marks split parameters only when it initialises them, which we skip. And without expert
    parallelism it would not sum an expert's gradient over ranks that hold other tokens.
    """
    tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    marks: dict[str, object] = {"allreduce": not binding.is_expert}
    if binding.layout.dim is not None:
        marks |= {"tensor_model_parallel": True, "partition_dim": binding.layout.dim}
        marks |= {"sequence_parallel": False}
    vars(parameter).update(marks)
