"""Check that an engine suits a run, and take it over."""

import contextlib
from typing import Any
from urllib.parse import urlsplit

from offbeat.configs.errors import ConfigError
from offbeat.launch.placement.engine_limits import length_keys, replayed_routing
from offbeat.launch.preflight import Job, check_cache_size
from offbeat.rollout.engines.client import UNCHANGED_WEIGHTS, EngineClient, RequestFailed
from offbeat.runtime import network
from offbeat.trainer.model.adapters import adapter_targets
from offbeat.weight_sync.engine_layout import EngineLayout

_DTYPE_NAMES = {"float": "float32", "auto": "bfloat16"}  # other spellings that SGLang takes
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


async def take_over(
    job: Job, engine: EngineClient, our_address: str, is_managed: bool
) -> EngineLayout:
    """It is left paused, so it serves nothing until it has had a sync."""
    info, where = await engine.server_info(), f"{engine.name} at {engine.endpoint.url}"
    if _DTYPE_NAMES.get(info["dtype"], info["dtype"]) != job.dtype or info.get("quantization"):
        raise ConfigError(f"{where} must be started with --dtype {job.dtype}, unquantised.")
    if info.get("dp_size", 1) > 1 or info.get("pp_size", 1) > 1:
        raise ConfigError(f"{where} has --dp-size or --pp-size. Start separate servers instead.")
    if not info.get("embedded"):
        _check_layout(job, info, where)
        _check_features(job, info, where)
    if not is_managed:
        await _check_weights(job, engine, where)
    if job.placement.transport == "broadcast":
        if info["device"] != job.placement.device:
            raise ConfigError(
                f"{where} runs on {info['device']} and the learner on {job.placement.device}, "
                "so they can't share a group. Set sync.transport=disk."
            )
        towards = network.address_towards(urlsplit(engine.endpoint.url).hostname or "")
        if network.is_loopback(our_address) and not network.is_loopback(towards):
            raise ConfigError(
                f"{where} can't reach a learner on loopback. Start the run with launcher.interface."
            )
    if info["device"] == "cpu" and job.architecture.num_key_value_heads % info["tp_size"]:
        raise ConfigError(f"On a CPU, the TP size of {where} must divide the key-value heads.")
    check_cache(job, info, where)
    _check_context(job, info, where)
    # An earlier run may have left requests, or an update that it never ended.
    await engine.pause("abort")
    with contextlib.suppress(RequestFailed):
        await engine.end_update()
    return EngineLayout.of(info)


def check_cache(job: Job, info: dict[str, Any], where: str) -> None:
    if job.dataset:
        room = info["max_total_num_tokens"]
        check_cache_size(job.config, room, job.dataset.longest_episode, where)


def _check_context(job: Job, info: dict[str, Any], where: str) -> None:
    """SGLang serves a context that YaRN has stretched only if it is told to."""
    longest, model = job.dataset.longest_episode if job.dataset else 0, job.architecture
    if longest > max(model.max_position_embeddings, info.get("max_req_input_len", longest)):
        raise ConfigError(
            f"{where} has too short a context for an episode of {longest} tokens. Start it with "
            f"--context-length {model.context_tokens} and SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
            f"=1, or lower {length_keys(job.config)}."
        )


def _check_layout(job: Job, info: dict[str, Any], where: str) -> None:
    for key, allowed in _PLAIN_LAYOUT.items():
        applies = job.architecture.experts or key.startswith("attn_")
        if applies and info.get(key, allowed[0]) not in allowed:
            flag = f"--{key.replace('_', '-')}"
            fix = f"with {flag} triton" if "triton" in allowed else f"without {flag}"
            raise ConfigError(
                f"{where} has {flag} {info[key]}, under which a sync can't be checked. "
                f"Start it {fix}."
            )
    experts = job.architecture.experts
    may_fuse = info["device"] != "cpu" and not info["disable_shared_experts_fusion"]
    if experts and experts.shared_width and may_fuse:
        raise ConfigError(f"{where} must be started with --disable-shared-experts-fusion.")


def _check_features(job: Job, info: dict[str, Any], where: str) -> None:
    if replayed_routing(job.config, job.architecture) and not info["enable_return_routed_experts"]:
        raise ConfigError(
            f"{where} doesn't record the experts that it chooses. Start it with "
            "--enable-return-routed-experts, or set train.replay_routing=false."
        )
    lora = job.config.lora
    if lora.rank and not (info["enable_lora"] and (info["max_lora_rank"] or 0) >= lora.rank):
        targets = " ".join(adapter_targets(job.architecture, lora))
        raise ConfigError(
            f"{where} must be started with --enable-lora --max-lora-rank {lora.rank} "
            f"--lora-target-modules {targets}."
        )
    if info["enable_lora"] and not lora.rank:
        raise ConfigError(f"{where} has --enable-lora. Start it without, or set lora.rank.")


async def _check_weights(job: Job, engine: EngineClient, where: str) -> None:
    # Its flags don't show a quantisation that came with its checkpoint.
    if any(name.endswith(_QUANTISED_ENDINGS) for name in (await engine.checksums(None))[0]):
        raise ConfigError(
            f"{where} holds quantised weights, and a sync sends {job.dtype}. Start it on a "
            "config.json without quantization_config, with --load-format dummy."
        )
    if job.config.lora.rank and (await engine.model_info())["weight_version"] != UNCHANGED_WEIGHTS:
        raise ConfigError(f"{where} has had its weights changed, so LoRA has no base. Restart it.")
