"""A checkpoint's architecture, read from its config.json. This needs no torch."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from offbeat.configs.errors import ConfigError

Size = Annotated[int, Meta(ge=1)]

# What sets each family apart, and the defaults of its config class in transformers.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {**_QWEN, "qkv_bias": True},
    "qwen3": {**_QWEN, "qk_norm": True, "head_dim": 128},
}
_UNSUPPORTED = ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")


class Rope(Struct, frozen=True):
    rope_theta: float = 10000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class Architecture(Struct, frozen=True, kw_only=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    rope: Rope = Rope()


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    try:
        given = {k: v for k, v in json.loads(path.read_bytes()).items() if v is not None}
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}. Is this a model folder?") from None
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None
    family = given.get("model_type")
    if family not in FAMILIES:
        raise ConfigError(f"{path} has model_type {family}. Supported: {', '.join(FAMILIES)}.")

    # transformers 5 writes rope_parameters, and earlier versions rope_theta and rope_scaling.
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    rope = {
        "rope_theta": given.get("rope_theta", 1e4),
        "rope_type": rope.get("type", "default"),
    } | rope
    refused = [name for name in _UNSUPPORTED if given.get(name)]
    if rope["rope_type"] not in ("default", "llama3"):
        refused.append(f"{rope['rope_type']} RoPE scaling")
    if given.get("hidden_act", "silu") != "silu":
        refused.append(f"hidden_act {given['hidden_act']}")
    if refused:
        raise ConfigError(f"{path} uses {' and '.join(refused)}, which offbeat does not support.")
    try:
        heads = given["num_attention_heads"]
        derived = {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads}
        return msgspec.convert(derived | FAMILIES[family] | given | {"rope": rope}, Architecture)
    except (KeyError, TypeError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path} has a missing or wrong value: {error}") from None


def check_tensor_parallel(model: Architecture, key: str, size: int) -> None:
    """The learner and SGLang split a model by the same rules."""
    heads, groups = model.num_attention_heads, model.num_key_value_heads
    qkv_rows = (heads + 2 * groups) * model.head_dim

    def obstacle(tp: int) -> str | None:
        if heads % tp:
            return f"{heads} attention heads"
        if (groups % tp and tp % groups) or qkv_rows % tp:
            return f"{groups} key-value heads"
        return f"MLP width of {model.intermediate_size}" if model.intermediate_size % tp else None

    if reason := obstacle(size):
        fits = [tp for tp in range(1, heads + 1) if not obstacle(tp)]
        raise ConfigError(
            f"{key}={size} does not divide the model's {reason}. Use {_either(fits)}."
        )


def check_pipeline_parallel(model: Architecture, size: int) -> None:
    layers = model.num_hidden_layers
    if layers % size:
        fits = [pp for pp in range(1, layers + 1) if layers % pp == 0]
        raise ConfigError(
            f"parallel.pp={size} does not divide the model's {layers} layers. Use {_either(fits)}."
        )


def _either(numbers: list[int]) -> str:
    *most, last = map(str, numbers)
    return f"{', '.join(most)} or {last}" if most else last
