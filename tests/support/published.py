"""What the config.json of each recipe's model says, so that tests need no download."""

import json

from offbeat.trainer.model.architecture import read_architecture

_QWEN3 = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "head_dim": 128,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "use_sliding_window": False,
    "vocab_size": 151936,
}
_DENSE = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_key_value_heads": 8,
}
_SPARSE = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
}


def _qwen3(common, layers, hidden, mlp, heads, **rest):
    return common | {
        "num_hidden_layers": layers,
        "max_window_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        **rest,
    }


CONFIGS = {
    "Qwen/Qwen3-0.6B": _qwen3(_DENSE, 28, 1024, 3072, 16, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": _qwen3(_DENSE, 36, 4096, 12288, 32),
    "Qwen/Qwen3-32B": _qwen3(_DENSE, 64, 5120, 25600, 64),
    "Qwen/Qwen3-30B-A3B": _qwen3(_SPARSE, 48, 2048, 6144, 32, moe_intermediate_size=768),
    "Qwen/Qwen3-235B-A22B": _qwen3(_SPARSE, 94, 4096, 12288, 64, moe_intermediate_size=1536),
    "deepseek-ai/DeepSeek-V3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "attention_bias": False,
        "attention_dropout": 0.0,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "ep_size": 1,
        "first_k_dense_replace": 3,
        "hidden_act": "silu",
        "hidden_size": 7168,
        "initializer_range": 0.02,
        "intermediate_size": 18432,
        "kv_lora_rank": 512,
        "max_position_embeddings": 163840,
        "model_type": "deepseek_v3",
        "moe_intermediate_size": 2048,
        "moe_layer_freq": 1,
        "n_group": 8,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_attention_heads": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 61,
        "num_key_value_heads": 128,
        "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
        },
        "rms_norm_eps": 1e-6,
        "rope_scaling": {
            "beta_fast": 32,
            "beta_slow": 1,
            "factor": 40,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
            "type": "yarn",
        },
        "rope_theta": 10000,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "tie_word_embeddings": False,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "torch_dtype": "bfloat16",
        "v_head_dim": 128,
        "vocab_size": 129280,
    },
}
PROMPT_TOKENS = 1024  # the longest that figures for the recipes allow for
# Each GPU recipe, with its nodes, the GPUs of each, their GB, and its billions of parameters.
RECIPES = [
    ("qwen3-0.6b-lora", 1, 1, 24, 0.6),
    ("qwen3-8b", 1, 8, 80, 8.2),
    ("qwen3-32b", 4, 8, 80, 32.8),
    ("qwen3-30b-a3b", 16, 8, 80, 30.5),
    ("qwen3-235b-a22b", 16, 8, 80, 235.1),
    ("deepseek-v3", 48, 8, 80, 671.0),
]


def architecture(name, folder):
    """Writes the model's config.json into `folder`, and reads it as a run does."""
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return read_architecture(folder)
