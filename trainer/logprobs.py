"""Log-probs from hidden states, with the vocabulary split over ranks and the rows in chunks.

Logits exist for one chunk at a time. The backward pass computes them again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Head:
    vocab_size: int  # without padding
    temperature: float
    group: dist.ProcessGroup
    chunk_logits: int


def token_logprobs(
    hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """The log-prob of each target after its row, and that row's entropy, in float32.

    `hidden` is [tokens, hidden size] and `weight` is this rank's part of the vocabulary. Several
    targets may follow one row. The entropy has no gradient.
    """
    needed, rows = rows.unique(return_inverse=True)
    return _TokenLogprobs.apply(hidden[needed], weight, rows, targets, head)


def _reduce(tensor: Tensor, head: Head, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if head.group.size() > 1:
        dist.all_reduce(tensor, op, head.group)
    return tensor


def _chunks(
    hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, head: Head
) -> Iterator[tuple[slice, Tensor, Tensor, tuple[Tensor, Tensor]]]:
    """A span of rows, its logits, the targets that are among them, and their places there."""
    first = head.group.rank() * len(weight)
    columns = targets - first
    local = (columns >= 0) & (columns < len(weight))
    step = max(1, head.chunk_logits // len(weight))
    for start in range(0, len(hidden), step):
        span = slice(start, start + step)
        logits = (hidden[span] @ weight.T).float()
        if head.temperature != 1:
            logits /= head.temperature
        logits[:, max(0, head.vocab_size - first) :] = -1e30  # finite, so that 0 * logit is 0
        (mine,) = (local & (rows >= start) & (rows < span.stop)).nonzero(as_tuple=True)
        yield span, logits, mine, (rows[mine] - start, columns[mine])


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, head: Head
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(len(targets), dtype=torch.float32)
        peaks = hidden.new_empty(len(hidden), dtype=torch.float32)
        sums = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        for span, logits, mine, places in _chunks(hidden, weight, rows, targets, head):
            peaks[span] = _reduce(logits.amax(-1), head, dist.ReduceOp.MAX)
            logits -= peaks[span, None]
            picked[mine] = logits[places]
            masses = logits.exp()
            sums[0, span], sums[1, span] = masses.sum(-1), masses.mul_(logits).sum(-1)
        total, weighted = _reduce(sums, head)
        entropy = (total.log() - weighted / total)[rows]
        ctx.head = head
        ctx.save_for_backward(hidden, weight, rows, targets, peaks, total)
        ctx.mark_non_differentiable(entropy)
        return _reduce(picked, head) - total.log()[rows], entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets, peaks, total = ctx.saved_tensors
        grad = grads[0] / ctx.head.temperature
        row_scale = torch.zeros_like(total).index_add_(0, rows, -grad) / total
        grad_hidden = torch.empty_like(hidden)
        needs_weight, grad_weight = ctx.needs_input_grad[1], None
        for span, logits, mine, places in _chunks(hidden, weight, rows, targets, ctx.head):
            logits.sub_(peaks[span, None]).exp_().mul_(row_scale[span, None])
            grad_logits = logits.index_put_(places, grad[mine], accumulate=True).to(hidden.dtype)
            grad_hidden[span] = grad_logits @ weight
            if needs_weight:
                part = grad_logits.T @ hidden[span]
                grad_weight = part.float() if grad_weight is None else grad_weight.add_(part)
        if needs_weight and grad_weight is None:  # an overlapped reduction waits for every weight
            grad_weight = torch.zeros_like(weight)
        return _reduce(grad_hidden, ctx.head), grad_weight, None, None, None
