"""Which tensors a Hugging Face checkpoint must hold, and in which of its files they are."""

import functools
import json
import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from offbeat.configs.errors import ConfigError
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.layers.spec import Shapes, prefixed

INDEX_FILE = "model.safetensors.index.json"
SCALE_SUFFIX = "_scale_inv"  # of an FP8 weight's scales

_PLAIN_TYPES = ("F64", "F32", "F16", "BF16")


def tensor_shapes(model: Architecture) -> Shapes:
    hidden = model.hidden_size
    shapes = {"model.embed_tokens.weight": [model.vocab_size, hidden]}
    for index in range(model.num_hidden_layers):
        shapes |= prefixed(f"model.layers.{index}", layer_shapes(model, index))
    shapes["model.norm.weight"] = [hidden]
    if not model.tie_word_embeddings:
        shapes["lm_head.weight"] = [model.vocab_size, hidden]
    return shapes


def layer_shapes(model: Architecture, index: int) -> Shapes:
    hidden, mlp = model.hidden_size, model.mlp_in(index)
    shapes = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    shapes |= prefixed("self_attn", model.attention.shapes(model))
    return shapes | prefixed(mlp.module, mlp.shapes(model))


@functools.cache
def parameter_count(model: Architecture) -> int:
    return sum(map(math.prod, tensor_shapes(model).values()))


@functools.cache
def active_weights(model: Architecture) -> int:
    """The matrix weights that one token is multiplied by, without the output layer's."""
    mlps = map(model.mlp_in, range(model.num_hidden_layers))
    return sum(model.attention.active_weights(model) + mlp.active_weights(model) for mlp in mlps)


def locate_tensors(folder: Path, model: Architecture) -> dict[str, Path]:
    """Find each tensor's file from the headers. A missing, extra or misshapen one is an error."""
    wanted, headers = tensor_shapes(model), _headers(folder)
    for name, (path, shape, dtype) in headers.items():
        if name not in wanted or dtype in _PLAIN_TYPES:
            continue
        if dtype != "F8_E4M3" or not model.fp8_block or len(shape) != 2:
            raise ConfigError(f"{path} has {name} as {dtype}, which config.json doesn't explain.")
        blocks = zip(shape, model.fp8_block, strict=True)
        wanted[name + SCALE_SUFFIX] = [math.ceil(size / block) for size, block in blocks]
    for name, (path, shape, _) in headers.items():
        if shape != wanted.get(name) and not _is_skipped(name, model):
            expected = f"gives it {wanted[name]}" if name in wanted else "has no place for it"
            raise ConfigError(f"{path} has {name} of shape {shape}, but config.json {expected}.")
    if missing := [name for name in wanted if name not in headers]:
        raise ConfigError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}.")
    return {name: headers[name][0] for name in wanted}


def skipped_tensors(folder: Path, model: Architecture) -> list[str]:
    """The tensors that the files hold, and that are neither trained, synced nor exported."""
    return [name for name in _headers(folder) if _is_skipped(name, model)]


def _is_skipped(name: str, model: Architecture) -> bool:
    first = model.num_hidden_layers
    head = tuple(f"model.layers.{first + index}." for index in range(model.prediction_layers))
    is_tied = name == "lm_head.weight" and model.tie_word_embeddings
    return is_tied or name.endswith("rotary_emb.inv_freq") or name.startswith(head)


def _headers(folder: Path) -> dict[str, tuple[Path, list[int], str]]:
    headers = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    part = file.get_slice(name)
                    headers[name] = path, part.get_shape(), part.get_dtype()
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"Can't read {path}: {error}") from None
    return headers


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
