"""How many actor processes a job gets when `rollout.actors` is not set."""

import math

from offbeat.configs.schema import Config
from offbeat.launch.placement.engine_limits import replayed_routing
from offbeat.trainer.model.architecture import Architecture

_MOST_ACTORS = 1024  # the limit of rollout.actors
_EPISODES_PER_ACTOR = 512  # in flight. Their rewards share the actor's few workers
_CORES_PER_ACTOR = 2  # one for its event loop, and one for those workers
_EPISODE_TOKENS_PER_S = 100  # about the most that a GPU engine gives each request of a batch
_BUSY_SHARE = 1 / 3  # of an actor's time, since replies come in bursts
_TOKEN_COST_S = 2e-6  # an estimate, to parse a sampled token and decode its text
_ROUTING_BYTE_COST_S = 24e-6 / 768  # to decode and check routing records, measured on 768 a token


def actors_needed(
    config: Config,
    model: Architecture | None,
    engines: int,
    on_gpus: bool,
    free_cores: float = math.inf,
) -> int:
    """The actors that keep up with `engines` sampling engines, as far as the free cores allow.

    Without a `model`, routing records are not counted.
    """
    engine = config.engine
    is_fast = engine.urls or (on_gpus and engine.kind == "sglang")
    if not (config.is_online and is_fast):
        return 1
    batch = config.train.prompts_per_step * config.rollout.samples_per_prompt
    in_flight = min(engines * engine.max_episodes, batch * (1 + config.staleness.max_lag))
    routing = replayed_routing(config, model) if model else None
    token_s = _TOKEN_COST_S + (routing.bytes_per_token * _ROUTING_BYTE_COST_S if routing else 0)
    busy_cores = in_flight * _EPISODE_TOKENS_PER_S * token_s
    wanted = math.ceil(max(in_flight / _EPISODES_PER_ACTOR, busy_cores / _BUSY_SHARE))
    return max(1, int(min(wanted, free_cores / _CORES_PER_ACTOR, _MOST_ACTORS)))
