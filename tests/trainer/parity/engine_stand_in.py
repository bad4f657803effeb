"""Stand-ins for Transformer Engine's layers, which need a GPU. They do what its docs say."""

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


class Linear(torch.nn.Module):
    """As in FP8: it computes with a copy of the weight, which only a first microbatch renews.

    With `fuse_wgrad_accumulation`, a first microbatch overwrites `main_grad` and others add to it.
    Autograd then gets a dummy, which is NaN here.
    """

    def __init__(self, weight):
        super().__init__()
        self.weight, self.fuse_wgrad_accumulation, self.is_first_microbatch = weight, False, True
        self.copies = self.fused_products = 0

    def forward(self, inputs, **_):
        is_first, self.is_first_microbatch = self.is_first_microbatch, False
        if is_first:
            self.copy, self.copies = self.weight.detach().clone(), self.copies + 1
        return _Product.apply(inputs, self.weight, self, is_first), None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight, layer, is_first):
        ctx.save_for_backward(inputs)
        ctx.layer, ctx.is_first = layer, is_first
        return inputs @ layer.copy.T

    @staticmethod
    def backward(ctx, grad):
        layer, weight = ctx.layer, ctx.layer.weight
        product = grad.flatten(0, -2).T @ ctx.saved_tensors[0].flatten(0, -2)
        if layer.fuse_wgrad_accumulation:
            (weight.main_grad.copy_ if ctx.is_first else weight.main_grad.add_)(product)
            weight.grad_added_to_main_grad, product = True, torch.full_like(product, torch.nan)
            layer.fused_products += 1
        return grad @ layer.copy, product, None, None
