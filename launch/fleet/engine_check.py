"""Check that an engine suits a run, and take it over."""

import contextlib
from urllib.parse import urlsplit

from offbeat.configs.errors import ConfigError
from offbeat.launch import network
from offbeat.launch.preflight import Job
from offbeat.rollout.engines.client import EngineClient, RequestFailed
from offbeat.weight_sync.engine_layout import EngineLayout

_DTYPE_NAMES = {"float": "float32", "auto": "bfloat16"}  # other spellings that SGLang takes


async def take_over(job: Job, engine: EngineClient, our_address: str) -> EngineLayout:
    """It is left paused, so it serves nothing until it has had a sync."""
    info, where = await engine.server_info(), f"{engine.name} at {engine.endpoint.url}"
    if _DTYPE_NAMES.get(info["dtype"], info["dtype"]) != job.dtype or info.get("quantization"):
        raise ConfigError(f"{where} must be started with --dtype {job.dtype}, unquantised.")
    if info.get("dp_size", 1) > 1 or info.get("pp_size", 1) > 1:
        raise ConfigError(f"{where} has --dp-size or --pp-size. Start separate servers instead.")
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
    assert job.dataset is not None
    if (room := info["max_total_num_tokens"]) <= job.dataset.longest_episode:
        raise ConfigError(
            f"{where} can cache {room} tokens, and an episode may need "
            f"{job.dataset.longest_episode}. Raise its --max-total-tokens (see engine.args), "
            "or lower rollout.max_new_tokens."
        )
    # An earlier run may have left requests, or an update that it never ended.
    await engine.pause("abort")
    with contextlib.suppress(RequestFailed):
        await engine.end_update()
    return EngineLayout.of(info)
