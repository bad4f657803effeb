"""A stand-in for Transformer Engine's attention, which needs a GPU. It does what its docs say."""

import itertools

import torch


class DotProductAttention(torch.nn.Module):
    def __init__(self, heads, sizes, num_gqa_groups, window_size, softmax_scale, **options):
        super().__init__()
        assert options["qkv_format"] == "thd"
        assert options["attn_mask_type"] == "padding_causal_bottom_right"
        self.shapes = [(heads, sizes[0]), *((num_gqa_groups, size) for size in sizes)]
        self.left, self.scale = window_size[0], softmax_scale

    def forward(self, q, k, v, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv):
        assert [tuple(x.shape[1:]) for x in (q, k, v)] == self.shapes
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        outputs, spans = [], (itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_kv))
        for (a, b), (c, d) in zip(*spans, strict=True):
            assert b - a <= max_seqlen_q and d - c <= max_seqlen_kv
            behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
            hidden = (behind < 0) | ((behind > self.left) & (self.left >= 0))
            scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * self.scale
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, v[c:d]))
        return torch.cat(outputs).flatten(1)
