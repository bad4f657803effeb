"""Reads the config.json of Mixtral, which is Mistral with experts in every layer."""

from offbeat.trainer.model.families import Values, mistral

DEFAULTS = {
    **mistral.DEFAULTS,
    "sliding_window": None,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def describe(config: Values) -> Values:
    experts = {
        "count": config["num_local_experts"],
        "per_token": config["num_experts_per_tok"],
        "width": config["intermediate_size"],
        "layers": [*range(config["num_hidden_layers"])],
        "module": "block_sparse_moe",
        "projections": ("w1", "w3", "w2"),
    }
    return mistral.describe(config) | {"experts": experts}
