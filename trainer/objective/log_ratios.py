"""Bounded arithmetic on log-ratios and probabilities. It loads no torch, for the controller."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0


def bounded_exp(log_ratio: "Tensor") -> "Tensor":
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def binary_kl(a: "Tensor", b: "Tensor") -> "Tensor":
    """KL(a ‖ b) for two probabilities of one token, with all other tokens as the other outcome."""
    a, b = (p.double().clamp(1e-6, 1 - 1e-6) for p in (a, b))
    return a * (a / b).log() + (1 - a) * ((1 - a) / (1 - b)).log()
