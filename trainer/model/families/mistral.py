"""Reads the config.json of Mistral, which is Llama with one sliding window for all layers."""

from offbeat.trainer.model.families import Unsupported, Values

DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def describe(config: Values) -> Values:
    if config.get("layer_types"):  # which transformers would ignore
        raise Unsupported("layer_types")
    return {"windows": [config.get("sliding_window")] * config["num_hidden_layers"]}
