"""A stand-in for DeepEP, which needs NVLink: the calls that Megatron makes, over an all-to-all.

As in DeepEP, a rank gets a token once however many of its experts the token chose, with those
experts numbered from 0 and the others as -1.
"""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
import torch.distributed as dist


class Buffer:
    set_num_sms = MagicMock()
    get_dispatch_config = get_combine_config = MagicMock(
        return_value=MagicMock(
            get_nvl_buffer_size_hint=lambda *_: 1, get_rdma_buffer_size_hint=lambda *_: 1
        )
    )

    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        chosen = torch.nn.functional.one_hot(topk_idx, num_experts).sum(1)
        is_in_rank = chosen.unflatten(1, (self.group.size(), -1)).any(2)
        return is_in_rank.sum(0), None, chosen.sum(0), is_in_rank, MagicMock()

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, **layout):
        assert x.dtype == torch.bfloat16
        if handle:
            return self._send(x, *handle), None, None, None, None, MagicMock()
        sent, ones = layout["num_tokens_per_rank"], [1] * self.group.size()
        tokens = layout["is_token_in_rank"].T.nonzero()[:, 1]
        handle = (tokens, sent.tolist(), self._exchange(sent, ones, ones).tolist(), len(x))
        x, experts, weights = (self._send(rows, *handle) for rows in (x, topk_idx, topk_weights))
        share = len(layout["num_tokens_per_expert"]) // self.group.size()
        is_mine = experts // share == self.group.rank()
        counts = (experts[is_mine] % share).bincount(minlength=share).tolist()
        return (
            x,
            torch.where(is_mine, experts % share, -1),
            weights * is_mine,
            counts,
            handle,
            MagicMock(),
        )

    def combine(self, x, handle, topk_weights=None, **_):
        tokens, sent, received, count = handle

        def summed(rows):
            returned = self._exchange(rows, received, sent)
            return rows.new_zeros(count, rows.shape[1]).index_add_(0, tokens, returned)

        return summed(x), None if topk_weights is None else summed(topk_weights), MagicMock()

    def _send(self, rows, tokens, sent, received, _):
        return self._exchange(rows[tokens], sent, received)

    def _exchange(self, rows, sent, received):
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, self.group)
        return out


def install():
    """Call it before importing Megatron."""
    sys.modules["deep_ep"] = MagicMock(Buffer=Buffer, __spec__=ModuleSpec("deep_ep", None))
    sys.modules["deep_ep.utils"] = MagicMock()
