"""Reads the config.json of Qwen3, which has a norm on each head's queries and keys."""

from offbeat.trainer.model.families import Values, qwen2

DEFAULTS = {**qwen2.DEFAULTS, "head_dim": 128}


def describe(config: Values) -> Values:
    return {"qk_norm": True, "windows": qwen2.windows(config)}
