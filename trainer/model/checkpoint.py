"""Which tensors a Hugging Face checkpoint must hold, and in which of its files they are."""

import json
import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from offbeat.configs.errors import ConfigError
from offbeat.trainer.model.architecture import Architecture

INDEX_FILE = "model.safetensors.index.json"


def tensor_shapes(model: Architecture) -> dict[str, list[int]]:
    hidden, mlp = model.hidden_size, model.intermediate_size
    q, kv = (
        heads * model.head_dim for heads in (model.num_attention_heads, model.num_key_value_heads)
    )
    layer = {
        "input_layernorm.weight": [hidden],
        "post_attention_layernorm.weight": [hidden],
        "self_attn.o_proj.weight": [hidden, q],
        "mlp.gate_proj.weight": [mlp, hidden],
        "mlp.up_proj.weight": [mlp, hidden],
        "mlp.down_proj.weight": [hidden, mlp],
    }
    for name, rows in (("q", q), ("k", kv), ("v", kv)):
        layer[f"self_attn.{name}_proj.weight"] = [rows, hidden]
        if model.qkv_bias:
            layer[f"self_attn.{name}_proj.bias"] = [rows]
        if model.qk_norm and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = [model.head_dim]
    shapes = {
        "model.embed_tokens.weight": [model.vocab_size, hidden],
        "model.norm.weight": [hidden],
    }
    if not model.tie_word_embeddings:
        shapes["lm_head.weight"] = [model.vocab_size, hidden]
    for index in range(model.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def parameter_count(model: Architecture) -> int:
    return sum(map(math.prod, tensor_shapes(model).values()))


def locate_tensors(folder: Path, model: Architecture) -> dict[str, Path]:
    """Reads headers only. Any tensor that is missing, extra or misshapen is an error."""
    wanted = tensor_shapes(model)
    found = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"Can't read {path}: {error}") from None
        for name, shape in shapes.items():
            if name not in wanted and name.endswith(("lm_head.weight", "rotary_emb.inv_freq")):
                continue  # both follow from other values
            if shape != wanted.get(name):
                expected = f"gives it {wanted[name]}" if name in wanted else "has no place for it"
                raise ConfigError(
                    f"{path} has {name} of shape {shape}, but config.json {expected}."
                )
            found[name] = path
    if missing := [name for name in wanted if name not in found]:
        raise ConfigError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}.")
    return found


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    try:
        names = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()
    except FileNotFoundError:
        raise ConfigError(
            f"{folder} has neither model.safetensors nor {INDEX_FILE}. "
            "Save the model as safetensors."
        ) from None
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"Can't read {folder / INDEX_FILE}: {error!r}") from None
    return [folder / name for name in sorted(set(names))]
