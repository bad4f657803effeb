"""Off-policy correction: importance weights and masks (gates), neither with a gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from offbeat.configs.sections.method import CorrectionConfig, Gate
from offbeat.trainer.objective.log_ratios import MAX_LOG_RATIO, binary_kl, bounded_exp
from offbeat.trainer.objective.tokens import Metrics, Tokens

_OUTLIER = 5.0  # a ratio above this, or below its inverse, counts as an outlier


def drift(t: Tokens) -> Tensor:
    """log(old policy / sampler): staleness plus engine mismatch. float64 keeps k3 good to 1e-12."""
    return (t.old - t.behaviour).double().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def correction_weight(t: Tokens, config: CorrectionConfig) -> Tensor:
    if config.weight == "none":
        return torch.ones_like(t.old)
    weight = bounded_exp(drift(t) if config.weight == "token" else t.sum(drift(t))).float()
    return weight if config.cap is None else weight.clamp(max=config.cap)


def passes_gate(t: Tokens, gate: Gate) -> Tensor:
    reduce = {"token": torch.clone, "seq_sum": t.sum, "seq_mean": t.mean, "seq_max": t.max}
    value = reduce[gate.level](_STATISTICS[gate.statistic](t))  # type: ignore[operator]
    value = bounded_exp(value) if gate.statistic == "ratio" else value
    low, high = gate.min or -torch.inf, torch.inf if gate.max is None else gate.max
    return (value >= low) & (value <= high)


def has_not_drifted(t: Tokens, limit: float) -> Tensor:
    return (t.advantages >= 0) | (t.mean(t.behaviour - t.logprobs.detach()) <= limit)


def passes_all(t: Tokens, config: CorrectionConfig) -> Tensor:
    passes = torch.ones_like(t.sample, dtype=torch.bool)
    for gate in config.gates.values():
        passes &= passes_gate(t, gate)
    if config.negative_drift is not None:
        passes &= has_not_drifted(t, config.negative_drift)
    return passes


def mismatch_metrics(t: Tokens) -> Metrics:
    z, k3, is_fresh = drift(t), _k3(t), t.lag == 0
    return {
        "mismatch/kl": k3,
        "mismatch/fresh_kl": (k3, is_fresh),
        "mismatch/fresh_ratio": (z.abs().exp(), is_fresh),
        "mismatch/squared": z.square(),
        "mismatch/ratio": z.exp(),
        "mismatch/weighted_ratio": (z.exp(), z.exp()),
        "mismatch/outliers": bounded_exp((t.logprobs.detach() - t.behaviour).abs()) > _OUTLIER,
    }


def _k3(t: Tokens) -> Tensor:
    return drift(t).expm1() - drift(t)


def _larger_kl(t: Tokens) -> Tensor:
    a, b = t.behaviour.exp(), t.old.exp()
    return torch.maximum(binary_kl(a, b), binary_kl(b, a))


_STATISTICS: dict[str, Callable[[Tokens], Tensor]] = {
    "ratio": drift,  # reduced first, as a log
    "k2": lambda t: drift(t).square() / 2,
    "k3": _k3,
    "abs": lambda t: drift(t).abs().exp(),
    "bkl": lambda t: binary_kl(t.behaviour.exp(), t.old.exp()),
    "bkl_both": _larger_kl,
}
