"""The policy loss: the sum over tokens of correction weight times surrogate.

Every tensor here has one entry for each token that carries loss, so no mask is needed. Dividing by
the step's token count is the learner's job.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from offbeat.configs.schema import ClipConfig, CorrectionConfig, MethodConfig

_MAX_LOG_RATIO = 20.0


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: ClipConfig) -> tuple[Tensor, Tensor]:
    """The loss of each token, and whether the clip took its gradient."""
    plain = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - clip.low, 1 + clip.high)
    return torch.where(bounded > plain, bounded, plain), bounded > plain


def correction_weight(drift: Tensor, config: CorrectionConfig) -> Tensor:
    """`drift` is the learner's old log-prob minus the sampler's: staleness plus engine mismatch."""
    if config.weight == "none":
        return torch.ones_like(drift)
    return _ratio(drift) if config.cap is None else _ratio(drift).clamp(max=config.cap)


def policy_loss(
    logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor], method: MethodConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """Per-token loss and metrics. Without `old_logprobs`, this is the batch's only update."""
    behaviour = arrays["logprobs"]
    old = arrays.get("old_logprobs", logprobs.detach())
    anchor = old if method.ratio.anchor == "old" else behaviour
    surrogate, clipped = clipped_surrogate(
        _ratio(logprobs - anchor), arrays["advantages"], method.surrogate.clip
    )
    # In float64, k3 stays accurate down to the 1e-12 that equal weights give.
    drift = (old - behaviour).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    weight = correction_weight(drift, method.correction)
    loss = weight * surrogate
    return loss, {
        "loss": loss.detach(),
        "entropy": entropy,
        "clip/share": clipped,
        "mismatch/kl": drift.double().expm1() - drift,
        "correction/mean": weight,
        "correction/capped": weight == (method.correction.cap or torch.inf),
    }
