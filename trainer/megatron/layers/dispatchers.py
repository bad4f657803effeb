"""Bring tokens to their experts and back, with the sorting done on the device.

Megatron's MoE layer calls a dispatcher's six methods in turn. Its own all-to-all dispatcher without
Transformer Engine, and its DeepEP one, make the host wait several times in each layer.
"""

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer.moe import fused_a2a
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from offbeat.trainer.kernels.permutation import Permutation

_ON_OWN_STREAM = {"async_finish": True, "allocate_on_comm_stream": True}  # as Megatron has it
_Weighted = tuple[Tensor, Tensor]  # rows, and the router's weight for each
_Counted = tuple[Tensor, Tensor, Tensor]  # rows, how many each expert has, and their weights


class SortingDispatcher(MoETokenDispatcher):
    """Sends a copy of a token for each of its experts.

    With expert parallelism the host waits once, since an all-to-all needs its sizes there.
    """

    def dispatch_preprocess(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> _Weighted:
        """Sort copies of the tokens by expert. `chosen` and `weights` are [tokens, experts]."""
        experts = _indices(chosen, self.config.moe_router_topk)
        self._counts, self._outward = chosen.sum(0), Permutation.by_expert(experts)
        weights = weights.gather(1, experts).flatten().index_select(0, self._outward.order)
        return self._outward.permute(hidden.squeeze(1)), weights

    def token_dispatch(self, rows: Tensor, weights: Tensor) -> _Weighted:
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

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> _Counted:
        """Sort the rows by expert. They arrive sorted first by the rank that sent them."""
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


class DeepEPDispatcher(MoETokenDispatcher):
    """Sends a token once to each node and rank. The host waits once, while DeepEP counts."""

    def dispatch_preprocess(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> _Weighted:
        self._experts = _indices(chosen, self.config.moe_router_topk)
        return hidden.squeeze(1).contiguous(), weights.gather(1, self._experts)

    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> _Weighted:
        count, group = self.config.num_moe_experts, self.ep_group
        tokens, self._experts, weights, self._counts, self._handle = fused_a2a.fused_dispatch(
            tokens, self._experts, weights, count, group, **_ON_OWN_STREAM
        )
        return tokens, weights

    def dispatch_postprocess(self, tokens: Tensor, weights: Tensor) -> _Counted:
        """Sort by expert. DeepEP numbers this rank's from 0, others -1, and counts on the host."""
        others_last = self._experts.masked_fill(self._experts < 0, len(self._counts))
        self._inward = Permutation.by_expert(others_last, int(self._counts.sum()))
        weights = weights.flatten().index_select(0, self._inward.order)
        return self._inward.permute(tokens), self._counts, weights

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return self._inward.unpermute(rows)

    def token_combine(self, tokens: Tensor) -> Tensor:
        return fused_a2a.fused_combine(tokens, self.ep_group, self._handle, **_ON_OWN_STREAM)[0]

    def combine_postprocess(self, tokens: Tensor) -> Tensor:
        return tokens[:, None]


def _indices(chosen: Tensor, per_token: int) -> Tensor:
    return chosen.float().topk(per_token, sorted=False).indices
