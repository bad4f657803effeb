"""Refuse a server whose weights a sync could not replace or verify."""

from typing import Any

from offbeat.configs.errors import ConfigError
from offbeat.rollout.engines.client import UNCHANGED_WEIGHTS, EngineClient
from offbeat.trainer.model.architecture import Architecture

_QUANTISED_ENDINGS = ("weight_scale", "weight_scale_inv", "qweight", "weight_packed")
# With other values SGLang reorders, moves or copies weights, and no checksum would hold.
_PLAIN_LAYOUT: dict[str, tuple[Any, ...]] = {
    "attn_dp_size": (1,),
    "attn_cp_size": (1,),
    "moe_dp_size": (1,),
    "moe_dense_tp_size": (None,),
    "moe_a2a_backend": ("none",),
    "moe_runner_backend": ("triton", "auto"),
    "enable_eplb": (False,),
    "enable_paged_experts": (False,),
    "ep_num_redundant_experts": (0,),
    "init_expert_location": ("trivial",),
}


def check_layout(model: Architecture, info: dict[str, Any], where: str) -> None:
    """Check the flags in an SGLang server's `info`. `where` names the server in messages."""
    for key, allowed in _PLAIN_LAYOUT.items():
        applies = model.experts or key.startswith("attn_")
        if applies and info.get(key, allowed[0]) not in allowed:
            flag = f"--{key.replace('_', '-')}"
            fix = f"with {flag} triton" if "triton" in allowed else f"without {flag}"
            raise ConfigError(
                f"{where} has {flag} {info[key]}, under which a sync can't be checked. "
                f"Start it {fix}."
            )
    experts = model.experts
    may_fuse = info["device"] != "cpu" and not info["disable_shared_experts_fusion"]
    if experts and experts.shared_width and may_fuse:
        raise ConfigError(f"{where} must be started with --disable-shared-experts-fusion.")


async def check_weights(engine: EngineClient, dtype: str, has_lora: bool, where: str) -> None:
    """Check the weights that a user's server has loaded."""
    # Its flags don't show a quantisation that came with its checkpoint.
    if any(name.endswith(_QUANTISED_ENDINGS) for name in (await engine.checksums(None))[0]):
        raise ConfigError(
            f"{where} holds quantised weights, and a sync sends {dtype}. Start it on a "
            "config.json without quantization_config, with --load-format dummy."
        )
    if has_lora and (await engine.model_info())["weight_version"] != UNCHANGED_WEIGHTS:
        raise ConfigError(f"{where} has had its weights changed, so LoRA has no base. Restart it.")
