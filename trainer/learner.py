"""One rank of the Megatron learner, and its three verbs.

All ranks make the same calls in the same order. The ranks of one data-parallel replica pass the
same sequences, and a replica may pass none.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from offbeat.configs.schema import TrainConfig
from offbeat.rollout.records import Sequence
from offbeat.trainer.logprobs import Head, token_logprobs
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.attention import TreePlan
from offbeat.trainer.model.gpt import PolicyModel
from offbeat.trainer.model.weights import StageWeights
from offbeat.trainer.packing import Pack, pack
from offbeat.trainer.state import TrainingState

# Log-probs, entropy and the sequences' arrays at the tokens with loss -> per-token loss, metrics.
Loss = Callable[[Tensor, Tensor, Mapping[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]

_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}


class Learner:
    def __init__(
        self,
        folder: Path,
        model: Architecture,
        config: TrainConfig,
        dtype: torch.dtype,
        device: torch.device,
        checkpoint: Path | None = None,
    ) -> None:
        self.config = config
        self._model, self._dtype, self._device = model, dtype, device
        self._module = PolicyModel(model, dtype, device)
        self.weights = StageWeights(self._module, model)
        if checkpoint is None:
            self.weights.load(folder)  # first, since the optimizer copies the weights that it finds

        # The distributed optimizer insists on Adam, and with one replica it only adds copies.
        sharded = config.optimizer == "adamw" and parallel_state.get_data_parallel_world_size() > 1
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=sharded
        )
        self._ddp = DistributedDataParallel(self._module.config, ddp, self._module)
        self._optimizer = get_megatron_optimizer(
            _optimizer_config(config, dtype, sharded), [self._ddp]
        )
        for group in self._optimizer.param_groups:
            group["weight_decay"] = config.weight_decay * group["wd_mult"]  # 0 for norms and biases
            if "fused" in group and config.optimizer == "adamw":  # only torch's has the option
                group["fused"] = True
        self.state = TrainingState(self._module, self._optimizer, config.optimizer == "adamw")
        if checkpoint:
            self.state.load(checkpoint)
        self._loss_tokens = 0

    @torch.no_grad()
    def forward(self, sequences: list[Sequence], temperature: float) -> list[np.ndarray]:
        """Each sequence's log-probs, 0 where there is no loss. Only the last stage gets values."""
        result = [np.zeros(len(sequence.tokens), np.float32) for sequence in sequences]

        def keep(members: list[int], logprobs: Tensor, entropy: Tensor) -> Tensor:
            masks = [sequences[index].arrays["loss_mask"] for index in members]
            parts = logprobs.cpu().split([int(mask.sum()) for mask in masks])
            for index, mask, part in zip(members, masks, parts, strict=True):
                result[index][mask] = part.numpy()
            return logprobs.sum()

        self._run(sequences, temperature, keep, forward_only=True)
        return result

    def forward_backward(
        self, sequences: list[Sequence], loss: Loss, temperature: float
    ) -> dict[str, float]:
        """Add the gradient of the summed loss. On the last stage, gives this replica's sums."""
        sums: Counter[str] = Counter()

        def summed_loss(members: list[int], logprobs: Tensor, entropy: Tensor) -> Tensor:
            arrays = {
                name: self._tensor([sequences[index].trained(name) for index in members])
                for name in sequences[members[0]].arrays
            }
            losses, metrics = loss(logprobs, entropy, arrays)
            sums.update({name: v.sum(dtype=torch.float64).item() for name, v in metrics.items()})
            self._loss_tokens += len(logprobs)
            return losses.sum()

        computed = self._run(sequences, temperature, summed_loss, forward_only=False)
        return {**sums, "tokens/computed": computed}

    @torch.no_grad()
    def optim_step(self, lr: float) -> float:
        """Reduce the gradients, divide by all replicas' tokens, clip and step. Gives their norm.

        Without tokens, or with a norm that is not finite, every rank leaves its weights alone.
        """
        tokens = torch.tensor(self._loss_tokens, device=self._device)
        finalize_model_grads([self._ddp], tokens)  # which also sums `tokens` over all replicas
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm())
        if tokens > 0 and math.isfinite(norm):
            if 0 < self.config.max_grad_norm < norm:
                grads = [p.grad for p in self._optimizer.get_parameters() if p.grad is not None]
                torch._foreach_mul_(grads, self.config.max_grad_norm / norm)
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step_with_ready_grads()
            self.state.updates += 1
        self._ddp.zero_grad_buffer()
        self._optimizer.zero_grad()
        self._loss_tokens = 0
        return norm

    def _tensor(self, parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self._device)

    def _run(
        self,
        sequences: list[Sequence],
        temperature: float,
        finish: Callable[[list[int], Tensor, Tensor], Tensor],
        forward_only: bool,
    ) -> int:
        """Run Megatron's schedule over the packed sequences. Gives the tokens that it computed."""
        max_tokens = self.config.microbatch_tokens or _MICROBATCH_TOKENS[self._device.type]
        stages = parallel_state.get_pipeline_model_parallel_world_size()
        packs = pack(sequences, max_tokens, self.config.share_prefixes, min_packs=stages)
        group = parallel_state.get_tensor_model_parallel_group()
        head = Head(self._model.vocab_size, temperature, group, _CHUNK_LOGITS[self._device.type])

        def forward_step(remaining: Iterator[Pack], module: Any) -> tuple[Tensor, Any]:
            batch = next(remaining)

            def on_last_stage(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
                members = [sequences[index] for index in batch.members]
                scored = [np.flatnonzero(member.arrays["loss_mask"]) for member in members]
                rows = [path[at - 1] for path, at in zip(batch.paths, scored, strict=True)]
                targets = [member.tokens[at] for member, at in zip(members, scored, strict=True)]
                scores = token_logprobs(
                    hidden[:, 0],
                    self._module.output_weight,
                    self._tensor(rows),
                    self._tensor(targets).long(),
                    head,
                )
                unused_count = torch.zeros((), dtype=torch.int, device=self._device)
                return finish(batch.members, *scores), unused_count, None

            tokens, positions = self._tensor([batch.tokens]).long(), self._tensor([batch.positions])
            plan = TreePlan.of(batch, self._device, self._dtype)
            return module(tokens, positions, plan), on_last_stage

        if packs:
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=iter(packs),
                model=self._ddp,
                num_microbatches=len(packs),
                seq_length=1,  # unused: stages exchange each microbatch's shape
                micro_batch_size=1,
                forward_only=forward_only,
            )
        return sum(len(batch.tokens) for batch in packs)


def _optimizer_config(config: TrainConfig, dtype: torch.dtype, sharded: bool) -> OptimizerConfig:
    return OptimizerConfig(
        optimizer="adam" if config.optimizer == "adamw" else "sgd",
        lr=config.lr,
        adam_beta1=config.betas[0],
        adam_beta2=config.betas[1],
        sgd_momentum=0.0,
        weight_decay=config.weight_decay,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        use_distributed_optimizer=sharded,
    )
