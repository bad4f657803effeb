"""Reads the config.json of Llama 2 and 3, and SmolLM2."""

from offbeat.trainer.model.families import Values

DEFAULTS = {"max_position_embeddings": 2048}  # for keys that config.json lacks


def describe(config: Values) -> Values:
    """The fields of Architecture that differ from the default. Llama is that default."""
    return {}
