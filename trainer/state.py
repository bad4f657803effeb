"""A learner's weights and optimizer state, as a Megatron distributed checkpoint.

Megatron's plain and distributed optimizers save in formats that the other can't load. So we save
one format for both: float32 weights under the model's own keys, and Adam's moments sharded as the
weights are. It loads under any layout and dtype.
"""

import dataclasses
import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    mcore_to_pyt_state_dict,
)
from torch import Tensor

from offbeat.configs.errors import RunError
from offbeat.trainer.model.gpt import PolicyModel
from offbeat.trainer.saved_weights import OPTIMIZER_PREFIX, first_cause, reading

_WEIGHTS = "weights"
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclasses.dataclass(frozen=True)
class _Slice:
    """The part of a flattened parameter that this rank optimises."""

    master: Tensor
    span: slice
    state: dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One rank's share of a checkpoint, in host memory."""

    shards: dict[str, Any]
    updates: int

    def write(self, folder: Path, group: dist.ProcessGroup) -> None:
        """Every rank calls this, on any thread. Nothing else may use `group` meanwhile.

        Megatron's own writer forks, and waits for ever if one of its children is killed.
        """
        try:
            dcp.save(
                self.shards,
                storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
                planner=MCoreSavePlanner(flatten_state_dict=False),
                process_group=group,
            )
            if group.rank() == 0:
                common = io.BytesIO()  # since torch reports a full disk as an internal error
                torch.save({"updates": self.updates}, common)
                (folder / "common.pt").write_bytes(common.getvalue())
                save_config(CheckpointingConfig("torch_dist", 1), str(folder))
        except (dcp.CheckpointException, OSError) as error:
            raise RunError(f"Can't write {folder}: {first_cause(error)}") from None


class TrainingState:
    def __init__(self, module: PolicyModel, optimizer: Any, has_moments: bool) -> None:
        self.updates = 0  # that the optimizer has made
        self._module, self._optimizer = module, optimizer
        self._kinds = (_WEIGHTS, *_MOMENTS) if has_moments else (_WEIGHTS,)
        self._is_distributed = optimizer.config.use_distributed_optimizer

    @torch.no_grad()
    def snapshot(self, copy: bool) -> Snapshot:
        """Replicas take turns, so each holds and writes an equal share.

        Without `copy`, training must not go on until the snapshot is written.
        """
        replicas = parallel_state.get_data_parallel_group()
        slices, loads, mine = self._slices(), [0] * replicas.size(), {}
        for parameter, template in self._templates():
            if any(template.replica_id[:-1]):  # another stage or tensor-parallel rank has it too
                continue
            owner = loads.index(min(loads))
            loads[owner] += parameter.numel()
            for kind in self._kinds:
                whole = self._collect(parameter, slices.get(parameter), kind, owner)
                if owner == replicas.rank():
                    on_host = whole.to("cpu", copy=copy)
                    mine[f"{kind}/{template.key}"] = _like(template, kind, on_host)
        apply_factories(mine)
        by_key = defaultdict(list)
        for shard in nested_values(mine):
            by_key[shard.key].append(shard)
        return Snapshot(mcore_to_pyt_state_dict(by_key, False), self.updates)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        slices, templates = self._slices(), list(self._templates())
        wanted = {
            f"{kind}/{index}": _like(template, kind, torch.zeros(parameter.shape))
            for index, (parameter, template) in enumerate(templates)
            for kind in (self._kinds if parameter in slices else (_WEIGHTS,))
        }
        # A moment is read by each replica that has a slice of it, which that check would refuse.
        with reading():
            loaded = dist_checkpointing.load(wanted, str(folder), validate_access_integrity=False)
        self.updates = loaded["updates"]
        for index, (parameter, _) in enumerate(templates):
            parameter.copy_(loaded[f"{_WEIGHTS}/{index}"])
            if part := slices.get(parameter):
                parts = {kind: loaded.pop(f"{kind}/{index}") for kind in self._kinds}
                self._restore(part, {kind: t.flatten()[part.span] for kind, t in parts.items()})

    def _restore(self, part: _Slice, values: dict[str, Tensor]) -> None:
        part.master.copy_(values.pop(_WEIGHTS).view_as(part.master))
        for kind, value in values.items():
            part.state[kind] = value.view_as(part.master).to(part.master.device, copy=True)
        if values and isinstance(self._optimizer.optimizer, torch.optim.AdamW):
            part.state["step"] = part.master.new_tensor(float(self.updates))
        elif values:  # Transformer Engine's Adam counts steps by group
            for group in self._optimizer.param_groups:
                group["step"] = self.updates

    def _templates(self) -> Iterator[tuple[Tensor, Any]]:
        """Each parameter, with Megatron's description of its place in the whole tensor."""
        # This gives each layer keys of its own, so that an export can read one at a time.
        described = self._module.sharded_state_dict(metadata={"non_homogeneous_layers": True})
        for name, parameter in self._module.named_parameters():
            yield parameter, described[name]

    def _slices(self) -> dict[Tensor, _Slice]:
        state = self._optimizer.optimizer.state
        if not self._is_distributed:
            masters = {p: getattr(p, "main_param", p) for p in self._module.parameters()}
            return {p: _Slice(master, slice(None), state[master]) for p, master in masters.items()}
        (optimizer,) = self._optimizer.chained_optimizers
        slices = {}
        for parameter, (group, place) in optimizer.model_param_group_index_map.items():
            master = optimizer.optimizer.param_groups[group]["params"][place]
            span = optimizer._get_model_param_range_map(parameter)["param"]
            slices[parameter] = _Slice(master, slice(span.start, span.end), state[master])
        return slices

    def _collect(self, parameter: Tensor, part: _Slice | None, kind: str, owner: int) -> Tensor:
        """This rank's shard of a weight or moment, whole on the replica `owner`."""
        value = {_WEIGHTS: part.master, **part.state}.get(kind) if part else None
        if value is not None and not self._is_distributed:
            return value.detach()
        whole = torch.zeros_like(parameter, dtype=torch.float32)  # a moment before any update
        if part and value is not None:
            whole.view(-1)[part.span] = value
        if self._is_distributed:
            replicas = parallel_state.get_data_parallel_group()
            dist.reduce(whole, group=replicas, group_dst=owner)
        return whole


def _like(template: Any, kind: str, data: Tensor) -> Any:
    key = template.key if kind == _WEIGHTS else f"{OPTIMIZER_PREFIX}{kind}.{template.key}"
    dtype = {"dtype": data.dtype} if isinstance(template, ShardedTensor) else {}
    return dataclasses.replace(template, key=key, data=data, **dtype)
