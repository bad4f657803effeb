"""Multi-head and grouped-query attention, for which Megatron's own layer serves."""

from collections.abc import Callable
from typing import Any

from offbeat.trainer.megatron.layers.replicated import Norm
from offbeat.trainer.model.architecture import Architecture


def module_spec(make_spec: Callable[..., Any], model: Architecture, with_te: bool) -> Any:
    """Megatron's spec of a transformer layer with this attention."""
    spec = make_spec(qk_layernorm=model.qk_norm)
    if model.qk_norm and not with_te:
        attention = spec.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = Norm
    return spec
