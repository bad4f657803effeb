"""Reads the config.json of DeepSeek-V3 and R1, with latent attention and grouped routing."""

from offbeat.trainer.model.families import Unsupported, Values
from offbeat.trainer.model.layers.mlp import DEEPSEEK_ROUTING

DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_interleave": True,
}


def describe(config: Values) -> Values:
    for key, value in DEEPSEEK_ROUTING.items():
        if config.get(key, value) != value:
            raise Unsupported(f"{key} {config[key]}")
    attention = {
        "kind": "latent",
        "query_rank": config.get("q_lora_rank"),
        "kv_rank": config["kv_lora_rank"],
        "rotary_dim": config["qk_rope_head_dim"],
        "value_dim": config["v_head_dim"],
        "interleaved": config.get("rope_interleave", False),
    }
    experts = {
        "count": config["n_routed_experts"],
        "per_token": config["num_experts_per_tok"],
        "width": config["moe_intermediate_size"],
        "shared_width": config["moe_intermediate_size"] * config.get("n_shared_experts", 0),
        "layers": [*range(config["first_k_dense_replace"], config["num_hidden_layers"])],
        "normalised": config.get("norm_topk_prob", False),
        "scale": config["routed_scaling_factor"],
        "groups": {"count": config["n_group"], "per_token": config["topk_group"]},
    }
    return {
        "head_dim": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "num_key_value_heads": config["num_attention_heads"],
        "attention": attention,
        "experts": experts,
        "prediction_layers": config.get("num_nextn_predict_layers", 0),
    }
