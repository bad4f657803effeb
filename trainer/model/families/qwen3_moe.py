"""Reads the config.json of Qwen3-MoE, which has Qwen3's attention, and experts."""

from offbeat.trainer.model.families import Values

DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def describe(config: Values) -> Values:
    layers, step = config["num_hidden_layers"], config["decoder_sparse_step"]
    dense = config.get("mlp_only_layers", [])
    experts = {
        "count": config.get("num_local_experts", config["num_experts"]),
        "per_token": config["num_experts_per_tok"],
        "width": config["moe_intermediate_size"],
        "layers": [index for index in range(step - 1, layers, step) if index not in dense],
        "normalised": config.get("norm_topk_prob", False),
    }
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    return {"qk_norm": True, "windows": [window] * layers, "experts": experts}
