"""Megatron's gradient buffers and optimizer, with one reduction for each step."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from offbeat.configs.schema import TrainConfig
from offbeat.trainer.model.gpt import PolicyModel
from offbeat.trainer.offload import MOMENTS, OffloadedAdamW


@dataclass(frozen=True)
class Slice:
    """The part of a flattened parameter that this rank optimises, in float32."""

    master: Tensor
    span: slice
    state: dict[str, Tensor]


class Optimizer:
    """Make it once the weights are loaded, since it copies them."""

    def __init__(self, chunks: Sequence[PolicyModel], train: TrainConfig, overlaps: bool) -> None:
        self.updates = 0
        self.moments = MOMENTS if train.optimizer == "adamw" else ()
        self._train, self._config = train, chunks[0].config
        replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        if self._config.num_moe_experts:
            replicas = max(replicas, parallel_state.get_expert_data_parallel_world_size())
        # The distributed optimizer insists on Adam, and with one replica it only adds copies.
        self.is_distributed = bool(self.moments) and replicas > 1
        self.overlaps, self._is_reducing = overlaps and replicas > 1, False
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=self.is_distributed,
            overlap_grad_reduce=self.overlaps,
        )
        self.chunks = [
            # Only the first chunk's backward pass ends late enough for small buckets to help.
            DistributedDataParallel(self._config, ddp, chunk, disable_bucketing=turn > 0)
            for turn, chunk in enumerate(chunks)
        ]
        config = OptimizerConfig(
            optimizer="adam" if self.moments else "sgd",
            lr=train.lr,
            bf16=self._config.bf16,
            params_dtype=self._config.params_dtype,
            use_distributed_optimizer=self.is_distributed,
        )
        self._megatron = get_megatron_optimizer(config, self.chunks, use_gloo_process_groups=False)
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer]
        for part in self._parts:  # one for experts, and one for the rest
            part.optimizer = _update_rule(part.optimizer.param_groups, train)

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """Around a schedule. With overlap, the last one's last microbatch starts the reduction."""
        self._is_reducing = is_last and self.overlaps
        self._config.no_sync_func = self._holding_back if self._is_reducing else None
        with contextlib.nullcontext() if self._is_reducing else self._holding_back():
            yield

    @contextlib.contextmanager
    def _holding_back(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for chunk in self.chunks:
                stack.enter_context(chunk.no_sync())
            yield

    @torch.no_grad()
    def step(self, lr: float, tokens: Tensor) -> float:
        if self.overlaps and not self._is_reducing:
            for chunk in self.chunks:
                chunk.start_grad_sync()
        finalize_model_grads(self.chunks, tokens)  # which also sums `tokens` over all replicas
        self._megatron.prepare_grads()
        norm, limit = float(self._megatron.get_grad_norm()), self._train.max_grad_norm
        if tokens > 0 and math.isfinite(norm):
            masters = [master for part in self._parts for master in part.get_parameters()]
            if 0 < limit < norm and (grads := [m.grad for m in masters if m.grad is not None]):
                torch._foreach_mul_(grads, limit / norm)
            for part in self._parts:
                for group in part.optimizer.param_groups:
                    group["lr"] = lr
            self._megatron.step_with_ready_grads()
            self.updates += 1
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self._megatron.zero_grad()
        self._is_reducing = False
        return norm

    def slices(self) -> dict[Tensor, Slice]:
        """By parameter. With the distributed optimizer, a rank has no part in most."""
        slices = {}
        for part in self._parts:
            rule = part.optimizer
            if self.is_distributed:
                for parameter, (group, place) in part.model_param_group_index_map.items():
                    master = rule.param_groups[group]["params"][place]
                    span = part._get_model_param_range_map(parameter)["param"]
                    slices[parameter] = Slice(
                        master, slice(span.start, span.end), rule.state[master]
                    )
                continue
            masters = set(part.get_parameters())
            for parameter in (p for chunk in self.chunks for p in chunk.parameters()):
                if (master := getattr(parameter, "main_param", parameter)) in masters:
                    slices[parameter] = Slice(master, slice(None), rule.state[master])
        return slices

    def restore(self, part: Slice, master: Tensor, moments: dict[str, Tensor]) -> None:
        """Set `updates` first."""
        part.master.copy_(master.view_as(part.master))
        home = "cpu" if self._train.offload_optimizer else part.master.device
        for kind, value in moments.items():
            part.state[kind] = value.view_as(part.master).to(home, copy=True)
        if moments:
            part.state["step"] = part.master.new_tensor(float(self.updates))


def _update_rule(groups: list[dict[str, Any]], train: TrainConfig) -> torch.optim.Optimizer:
    """torch's own, so that its state is the same whether or not Transformer Engine is there."""
    # Megatron's multiplier is 0 for norms and biases.
    empty = [{"params": [], "weight_decay": train.weight_decay * g["wd_mult"]} for g in groups]
    if train.optimizer == "sgd":
        rule: torch.optim.Optimizer = torch.optim.SGD(empty, train.lr)
    else:
        adam = OffloadedAdamW if train.offload_optimizer else torch.optim.AdamW
        rule = adam(empty, train.lr, train.betas, fused=True)
    for ours, theirs in zip(rule.param_groups, groups, strict=True):
        ours["params"] = theirs["params"]  # views of weights, which the constructor would refuse
    return rule
