"""Put the blocks together: the sum of weight · gates · surrogate, plus the regularisers.

The optimizer divides by `denominator`, once the sums of all microbatches and replicas are in.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from offbeat.configs.sections.method import MethodConfig, TeacherConfig
from offbeat.trainer.objective.correction import correction_weight, mismatch_metrics, passes_all
from offbeat.trainer.objective.custom import Custom
from offbeat.trainer.objective.regularisers import kl_estimate, kl_penalty, teacher_divergence
from offbeat.trainer.objective.selection import selected
from offbeat.trainer.objective.surrogates import SURROGATES, Ratio, preference_margin, ratio_of
from offbeat.trainer.objective.tokens import Gather, Metrics, Tokens, alone


@dataclass(frozen=True)
class Context:
    """What an update's loss needs besides its tokens."""

    gather: Gather = alone
    custom: Custom = field(default_factory=Custom)
    seed: int = 0
    entropy_coef: float = 0.0
    positive_weight: float = 0.0


def spans_samples(method: MethodConfig) -> bool:
    """A token's loss depends on the other tokens of its sample."""
    correction = method.correction
    return (
        "sequence" in (method.ratio.level, correction.weight)
        or method.surrogate.kind in ("gmpo", "vespo", "regress")
        or any(gate.level != "token" for gate in correction.gates.values())
        or correction.negative_drift is not None
        or method.custom.loss is not None
    )


def spans_update(method: MethodConfig) -> bool:
    """It depends on other samples, at the weights of the moment."""
    return method.select.is_used or method.surrogate.kind in ("gvpo", "dpo")


def token_weights(lengths: Tensor, aggregate: str, max_length: int) -> Tensor:
    """Takes the length of each token's sample."""
    if aggregate in ("seq_mean", "group_mean"):
        return 1 / lengths
    return torch.full(lengths.shape, 1 / max_length if aggregate == "const" else 1.0)


def observation_weights(counts: Tensor, method: MethodConfig, max_length: int) -> Tensor:
    """Of -log p at observed tokens. Takes how many each one's sample has."""
    return method.observation_nll * token_weights(counts, method.aggregate, max_length)


def denominator(t: Tokens, aggregate: str) -> int:
    if aggregate == "token_mean":
        return len(t)
    return len((t.groups if aggregate == "group_mean" else t.sample).unique())


def positive_weight(t: Tokens, method: MethodConfig, gather: Gather) -> float:
    """Makes a mean over the rewarded samples' tokens of what is divided by `denominator`."""
    if not method.positive_nll:
        return 0.0
    counts = torch.tensor([[denominator(t, method.aggregate), int((t.rewards > 0).sum())]])
    total, positive = gather(counts.double()).sum(0).tolist()
    return method.positive_nll * total / max(positive, 1)


def with_teacher(t: Tokens, config: TeacherConfig) -> Tokens:
    if not config.path or config.top_k:
        return t
    return t.adding(advantages=t.advantages + config.coef * (t.teacher - t.old))


def policy_loss(t: Tokens, method: MethodConfig, context: Context) -> tuple[Tensor, Metrics]:
    t = with_teacher(t, method.teacher)
    ratio = ratio_of(t, method.ratio)
    losses, metrics = _policy_term(t, ratio, method, context)
    if method.kl.coef:
        losses = losses + kl_penalty(t, ratio, method.kl)
    if method.entropy.is_used:
        losses = losses - context.entropy_coef * t.bonus_entropy
    if method.teacher.top_k:
        losses = losses + method.teacher.coef * teacher_divergence(t)
    loss = (t.weights * losses).sum()
    if context.positive_weight:
        loss = loss - context.positive_weight * torch.where(t.rewards > 0, t.logprobs, 0).sum()
    with torch.no_grad():
        return loss, metrics | _metrics(t, method)


def _policy_term(
    t: Tokens, ratio: Ratio, method: MethodConfig, context: Context
) -> tuple[Tensor, Metrics]:
    if method.custom.loss:
        (losses, metrics), clipped = context.custom.losses(t), None
    else:
        losses, clipped = SURROGATES[method.surrogate.kind](t, ratio, method.surrogate)
        metrics = {}
    if method.is_supervised:
        return losses, metrics
    weight, keeps = correction_weight(t, method.correction), passes_all(t, method.correction)
    clipped = torch.zeros_like(keeps) if clipped is None else clipped
    metrics |= {
        "clip/share": clipped,
        "correction/mean": weight,
        "correction/capped": weight == (method.correction.cap or torch.inf),
        "correction/gated": ~keeps,
    }
    if (select := method.select).is_used:
        chosen, restrained = selected(t, clipped, select, context.gather, context.seed)
        losses = losses + select.kl_cov.coef * torch.where(restrained, ratio.log.abs(), 0)
        keeps, metrics["select/dropped"] = keeps & chosen, ~chosen
    return torch.where(keeps, weight * losses, 0), metrics


def _metrics(t: Tokens, method: MethodConfig) -> Metrics:
    metrics: Metrics = {"entropy": t.entropy.detach()}
    if not method.is_supervised:
        blame = (-t.advantages).clamp(min=0)
        metrics |= mismatch_metrics(t) | {"length/blamed": (t.samples.truncated[t.sample], blame)}
    if method.has_reference:
        metrics["reference/kl"] = kl_estimate(t, "k3")
    if method.entropy.is_used:
        metrics["entropy/regularised"] = t.bonus_entropy
    if method.teacher.path:
        metrics["teacher/kl"] = t.old - t.teacher
    if method.surrogate.kind == "dpo":
        margin = preference_margin(t, method.surrogate.beta)
        metrics |= {"pairs/margin": (margin, t.weights), "pairs/accuracy": (margin > 0, t.weights)}
    return metrics
