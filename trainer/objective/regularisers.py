"""Terms for each token that no weight, gate or selection touches, and the critic's loss."""

import torch
from torch import Tensor

from offbeat.configs.sections.method import KlConfig
from offbeat.trainer.objective.surrogates import Ratio
from offbeat.trainer.objective.tokens import MAX_LOG_RATIO, Tokens, bounded_exp


def kl_estimate(t: Tokens, estimator: str) -> Tensor:
    gap = (t.reference - t.logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    if estimator == "k1":
        return -gap
    return gap.square() / 2 if estimator == "k2" else gap.expm1() - gap


def kl_penalty(t: Tokens, ratio: Ratio, config: KlConfig) -> Tensor:
    """The weight keeps its gradient, which is what removes the bias."""
    estimate = kl_estimate(t, config.estimator)
    if config.weight != "none":
        anchor = ratio.anchor if config.weight == "ratio" else t.logprobs.detach()
        estimate = estimate * bounded_exp(t.logprobs - anchor)
    return config.coef * estimate


def teacher_divergence(t: Tokens) -> Tensor:
    """The KL from the teacher, renormalised on its likeliest tokens, to the learner."""
    teacher = t.teacher_top.log_softmax(-1)
    return (teacher.exp() * (teacher - t.student_top)).sum(-1)


def value_loss(values: Tensor, t: Tokens, clip: float) -> Tensor:
    near = values.clamp(t.values - clip, t.values + clip)
    return torch.maximum((values - t.targets).square(), (near - t.targets).square()) / 2
