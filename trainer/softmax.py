"""The two passes over a chunk of logits, in plain torch. kernels/softmax.py has them in Triton.

In both, x is a logit times the scale, less a peak, and its mass is exp(x). A logit below its row's
floor has no mass.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

LEFT_OUT = -1e30  # a logit. It is finite, so that 0 times it is 0


@dataclass(frozen=True)
class GradientTerms:
    """Each row's terms: a non-target logit's gradient is mass · (constant + slope · x)."""

    peaks: Tensor
    constants: Tensor
    slopes: Tensor | None  # only the entropy has one


class Softmax:
    """The plain torch passes, which any device can run."""

    bytes_per_logit = 10  # the most that a pass holds, with logits in bfloat16

    def sums(self, logits: Tensor, scale: float, floors: Tensor | None) -> Tensor:
        """The peak, Σ mass, Σ mass·x and Σ mass² of each part of each row, as [rows, parts, 4]."""
        x = _without_dropped(logits.to(torch.float32, copy=True).mul_(scale), logits, floors)
        peaks = x.amax(1)
        masses = x.sub_(peaks[:, None]).exp()
        squares = torch.linalg.vector_norm(masses, dim=1).square()
        return torch.stack([peaks, masses.sum(1), x.mul_(masses).sum(1), squares], 1)[:, None]

    def gradient(
        self, logits: Tensor, scale: float, floors: Tensor | None, terms: GradientTerms
    ) -> Tensor:
        """The gradient of the logits. It may overwrite them."""
        x = torch.add(-terms.peaks[:, None], logits, alpha=scale)
        factors = terms.constants[:, None]
        if terms.slopes is not None:
            factors = torch.addcmul(factors, x, terms.slopes[:, None])
        return _without_dropped(x, logits, floors).exp_().mul_(factors).to(logits.dtype)


def _without_dropped(x: Tensor, logits: Tensor, floors: Tensor | None) -> Tensor:
    return x if floors is None else x.masked_fill_(logits < floors[:, None], LEFT_OUT)
