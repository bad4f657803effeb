"""The policy loss: the sum over tokens of weight · gates · surrogate, plus the regularisers.

The optimizer divides by `denominator`, once the sums of all microbatches and replicas are in.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from offbeat.configs.sections.method import MethodConfig, TeacherConfig
from offbeat.trainer.objective.correction import correction_weight, mismatch_metrics, passes_all
from offbeat.trainer.objective.custom import Custom
from offbeat.trainer.objective.regularisers import Term, kl_estimate, terms_in
from offbeat.trainer.objective.selection import selected
from offbeat.trainer.objective.surrogates import SURROGATES, Ratio, preference_margin, ratio_of
from offbeat.trainer.objective.tokens import Gather, Metrics, Tokens, alone
from offbeat.trainer.samples import StepInfo


@dataclass(frozen=True)
class LossContext:
    """What an optimizer update's loss needs besides its tokens and the method."""

    gather: Gather = alone
    custom: Custom = field(default_factory=Custom)
    seed: int = 0
    coefs: dict[Term, float] = field(default_factory=dict)  # from `term_coefs`


def token_weights(lengths: Tensor, aggregate: str, max_length: int) -> Tensor:
    """Each token's weight in the summed loss, given the length of its sample."""
    if aggregate in ("seq_mean", "group_mean"):
        return 1 / lengths
    return torch.full(lengths.shape, 1 / max_length if aggregate == "const" else 1.0)


def observation_weights(counts: Tensor, method: MethodConfig, max_length: int) -> Tensor:
    """The weight of -log p at an observed token, given how many its sample has."""
    return method.observation_nll * token_weights(counts, method.aggregate, max_length)


def denominator(t: Tokens, aggregate: str) -> int:
    if aggregate == "token_mean":
        return len(t)
    return len((t.groups if aggregate == "group_mean" else t.sample).unique())


def term_coefs(
    t: Tokens, method: MethodConfig, step: StepInfo, gather: Gather
) -> dict[Term, float]:
    """The coefficient of each term in use, given this replica's tokens of an update, on the host.

    A term with its own mean is rescaled here, since the optimizer divides all by `denominator`.
    """
    coefs = {term: term.coef(method, step) for term in terms_in(method)}
    for term in coefs:
        if term.mean_over:
            counts = [denominator(t, method.aggregate), int(term.mean_over(t).sum())]
            total, covered = gather(torch.tensor([counts]).double()).sum(0).tolist()
            coefs[term] = coefs[term] * total / max(covered, 1)
    return coefs


def with_teacher(t: Tokens, config: TeacherConfig) -> Tokens:
    if not config.path or config.top_k:
        return t
    return t.adding(advantages=t.advantages + config.coef * (t.teacher - t.old))


def policy_loss(t: Tokens, method: MethodConfig, context: LossContext) -> tuple[Tensor, Metrics]:
    t = with_teacher(t, method.teacher)
    ratio = ratio_of(t, method.ratio)
    losses, metrics = _policy_term(t, ratio, method, context)
    own_means = []
    for term, coef in context.coefs.items():
        if term.mean_over:
            own_means.append(coef * term.loss(t, ratio, method).where(term.mean_over(t), 0).sum())
        else:
            losses = losses + coef * term.loss(t, ratio, method)
    loss = sum(own_means, (t.weights * losses).sum())
    with torch.no_grad():
        return loss, metrics | _metrics(t, method)


def _policy_term(
    t: Tokens, ratio: Ratio, method: MethodConfig, context: LossContext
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
    for term in terms_in(method):
        metrics |= term.metrics(t)
    if method.teacher.path:
        metrics["teacher/kl"] = t.old - t.teacher
    if method.surrogate.kind == "dpo":
        margin = preference_margin(t, method.surrogate.beta)
        metrics |= {"pairs/margin": (margin, t.weights), "pairs/accuracy": (margin > 0, t.weights)}
    return metrics
