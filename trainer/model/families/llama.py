"""Llama 2 and 3, and SmolLM2."""

from offbeat.trainer.model.families import Values

DEFAULTS = {"max_position_embeddings": 2048}


def describe(config: Values) -> Values:
    return {}
