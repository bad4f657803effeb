"""Reads the config.json of Qwen2 and Qwen2.5, which have biases on queries, keys and values."""

from offbeat.trainer.model.families import Unsupported, Values

DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def describe(config: Values) -> Values:
    return {"qkv_bias": True, "windows": windows(config)}


def windows(config: Values) -> list[int | None]:
    size = config.get("sliding_window") if config.get("use_sliding_window") else None
    by_type = {"full_attention": None, "sliding_attention": size}
    if not (types := config.get("layer_types")):
        first = config.get("max_window_layers", 0)
        return [size if index >= first else None for index in range(config["num_hidden_layers"])]
    for unknown in set(types) - set(by_type):
        raise Unsupported(f"layers of type {unknown}")
    return [by_type[kind] for kind in types]
