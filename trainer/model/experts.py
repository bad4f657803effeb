"""A rank's experts as grouped products, and the dispatcher that brings them their tokens.

They stand where Megatron's do when Transformer Engine is absent. Megatron's own run one expert
after another, and make the host wait three times in each layer.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor, nn

from offbeat.trainer.kernels.grouped_linear import grouped_linear
from offbeat.trainer.kernels.permutation import Permutation
from offbeat.trainer.kernels.swiglu import swiglu
from offbeat.trainer.uploads import upload


def group_experts(layer: Any, device: torch.device, has_deepep: bool) -> None:
    """Replace the experts of a Megatron MoE layer, and its dispatcher unless that is DeepEP."""
    config = layer.config
    sizes = (layer.num_local_experts, config.hidden_size, config.moe_ffn_hidden_size)
    layer.experts = GroupedExperts(*sizes, config.params_dtype, device)
    if not has_deepep:
        layer.token_dispatcher = SortingDispatcher(config, get_default_pg_collection())


class GroupedLinear(nn.Module):
    """Its parameters are `weight0`, `weight1` and so on, as in Transformer Engine's layer."""

    def __init__(self, stack: Tensor) -> None:
        super().__init__()
        self._weights = [nn.Parameter(weight) for weight in stack]
        # Megatron's buffers hold parameters in reverse, which leaves these in order there too.
        for expert in reversed(range(len(stack))):
            self.register_parameter(f"weight{expert}", self._weights[expert])

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        return grouped_linear(rows, counts, self._weights)


class GroupedExperts(nn.Module):
    def __init__(
        self, count: int, hidden_size: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = (
            GroupedLinear(torch.empty(count, *shape, dtype=dtype, device=device))
            for shape in ((2 * width, hidden_size), (hidden_size, width))
        )

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """Takes rows sorted by expert, how many each expert has, and the router's weights."""
        if counts.device != rows.device:  # DeepEP counts on the host
            (counts,) = upload([counts], rows.device)
        return self.linear_fc2(swiglu(self.linear_fc1(rows, counts), weights), counts), None


class SortingDispatcher(MoETokenDispatcher):
    """Sorts tokens by expert on the device. Megatron's MoE layer calls these methods in turn.

    With expert parallelism the host waits once, since an all-to-all needs its sizes there.
    """

    def dispatch_preprocess(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`chosen` and `weights` are [tokens, experts]."""
        experts = chosen.float().topk(self.config.moe_router_topk, sorted=False).indices
        self._counts, self._outward = chosen.sum(0), Permutation.by_expert(experts)
        weights = weights.gather(1, experts).flatten().index_select(0, self._outward.order)
        return self._outward.permute(hidden.squeeze(1)), weights

    def token_dispatch(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self.ep_size == 1:
            return rows, weights
        sent = self._counts.view(self.ep_size, -1)
        self._counts = torch.empty_like(sent)
        dist.all_to_all_single(self._counts, sent, group=self.ep_group)
        self._received, self._sent = torch.stack([self._counts, sent]).sum(2).tolist()
        rows, weights = (
            tensor_parallel.all_to_all(self.ep_group, x, self._received, self._sent)
            for x in (rows, weights)
        )
        return rows, weights

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows arrive sorted by the rank that sent them, and only then by expert."""
        if self.ep_size == 1:
            return rows, self._counts, weights
        runs = torch.repeat_interleave(self._counts.flatten(), output_size=len(rows))
        self._inward = Permutation.by_expert(runs[:, None] % self._counts.shape[1])
        weights = weights.index_select(0, self._inward.order)
        return self._inward.permute(rows), self._counts.sum(0), weights

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return rows if self.ep_size == 1 else self._inward.unpermute(rows)

    def token_combine(self, rows: Tensor) -> Tensor:
        if self.ep_size == 1:
            return rows
        return tensor_parallel.all_to_all(self.ep_group, rows, self._sent, self._received)

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self._outward.unpermute(rows)[:, None]
