"""The one mapping between Megatron's parameters and Hugging Face's, for load, sync and export.

A layout says how a parameter is made from Hugging Face tensors and split over tensor-parallel
ranks. `shard` takes tensors or safetensors slices, so a rank reads little more than its own part.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture


class Layout(Protocol):
    dim: int | None  # the dimension that is split, or None if every rank holds all of it

    def shard(self, parts: Sequence[Any], model: Architecture, rank: int, size: int) -> Tensor: ...
    def join(self, shards: Sequence[Tensor], model: Architecture) -> Sequence[Tensor]: ...


def _shape(part: Any) -> Sequence[int]:
    return part.shape if isinstance(part, Tensor) else part.get_shape()


def _span(length: int, index: int, count: int) -> slice:
    width = -(-length // count)
    return slice(min(index * width, length), min((index + 1) * width, length))


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


class Replicated:
    dim: int | None = None

    def shard(self, parts: Sequence[Any], model: Architecture, rank: int, size: int) -> Tensor:
        return parts[0][:]

    def join(self, shards: Sequence[Tensor], model: Architecture) -> Sequence[Tensor]:
        return shards[:1]


class Columns:
    dim: int | None = 1

    def shard(self, parts: Sequence[Any], model: Architecture, rank: int, size: int) -> Tensor:
        return parts[0][:, _span(_shape(parts[0])[1], rank, size)]

    def join(self, shards: Sequence[Tensor], model: Architecture) -> Sequence[Tensor]:
        return [_cat(shards, dim=1)]


class Vocabulary:
    """Rows, with zero rows added so that they divide evenly."""

    dim: int | None = 0

    def shard(self, parts: Sequence[Any], model: Architecture, rank: int, size: int) -> Tensor:
        rows = parts[0][_span(model.vocab_size, rank, size)]
        padding = -(-model.vocab_size // size) - len(rows)
        return torch.nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows

    def join(self, shards: Sequence[Tensor], model: Architecture) -> Sequence[Tensor]:
        return [_cat(shards)[: model.vocab_size]]


class GateUp:
    """Each rank holds its rows of the gate, then its rows of the up projection."""

    dim: int | None = 0

    def shard(self, parts: Sequence[Any], model: Architecture, rank: int, size: int) -> Tensor:
        return torch.cat([part[_span(model.intermediate_size, rank, size)] for part in parts])

    def join(self, shards: Sequence[Tensor], model: Architecture) -> Sequence[Tensor]:
        return [_cat(halves) for halves in zip(*(shard.chunk(2) for shard in shards), strict=True)]


class GroupedQKV:
    """Rows go by key-value group: its query heads, its key, its value. Ranks may split a group."""

    dim: int | None = 0

    def shard(self, parts: Sequence[Any], model: Architecture, rank: int, size: int) -> Tensor:
        blocks = min(size, model.num_key_value_heads)
        block, within = divmod(rank, size // blocks)
        groups = (model.num_key_value_heads // blocks, -1)
        mine = [part[_span(_shape(part)[0], block, blocks)].unflatten(0, groups) for part in parts]
        return torch.cat(mine, dim=1).flatten(0, 1).chunk(size // blocks)[within]

    def join(self, shards: Sequence[Tensor], model: Architecture) -> Sequence[Tensor]:
        groups, head = model.num_key_value_heads, model.head_dim
        widths = [model.num_attention_heads // groups * head, head, head]
        grouped = _cat(shards).unflatten(0, (groups, -1))
        return [part.flatten(0, 1) for part in grouped.split(widths, dim=1)]


def _qkv(kind: str) -> list[str]:
    return [f"self_attn.{name}_proj.{kind}" for name in "qkv"]


# A family uses the rows whose parameters its model has.
MODEL_RULES: dict[str, tuple[Layout, list[str]]] = {
    "embedding.word_embeddings.weight": (Vocabulary(), ["model.embed_tokens.weight"]),
    "decoder.final_layernorm.weight": (Replicated(), ["model.norm.weight"]),
    "output_layer.weight": (Vocabulary(), ["lm_head.weight"]),
}
LAYER_RULES: dict[str, tuple[Layout, list[str]]] = {
    "input_layernorm.weight": (Replicated(), ["input_layernorm.weight"]),
    "self_attention.linear_qkv.weight": (GroupedQKV(), _qkv("weight")),
    "self_attention.linear_qkv.bias": (GroupedQKV(), _qkv("bias")),
    "self_attention.q_layernorm.weight": (Replicated(), ["self_attn.q_norm.weight"]),
    "self_attention.k_layernorm.weight": (Replicated(), ["self_attn.k_norm.weight"]),
    "self_attention.linear_proj.weight": (Columns(), ["self_attn.o_proj.weight"]),
    "pre_mlp_layernorm.weight": (Replicated(), ["post_attention_layernorm.weight"]),
    "mlp.linear_fc1.weight": (GateUp(), ["mlp.gate_proj.weight", "mlp.up_proj.weight"]),
    "mlp.linear_fc2.weight": (Columns(), ["mlp.down_proj.weight"]),
}
# Transformer Engine fuses each norm into the linear layer after it.
LAYER_RULES["self_attention.linear_qkv.layer_norm_weight"] = LAYER_RULES["input_layernorm.weight"]
LAYER_RULES["mlp.linear_fc1.layer_norm_weight"] = LAYER_RULES["pre_mlp_layernorm.weight"]


@dataclass(frozen=True)
class Binding:
    layout: Layout
    hf_names: list[str]
    is_copy: bool = False  # the last stage's copy of tied embeddings: loaded, but never sent


def bind(name: str, model: Architecture, first_layer: int) -> Binding:
    """`first_layer` is the model-wide index of this pipeline stage's layer 0."""
    if match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
        layout, parts = LAYER_RULES[match[2]]
        return Binding(layout, [f"model.layers.{first_layer + int(match[1])}.{p}" for p in parts])
    if name == "output_layer.weight" and model.tie_word_embeddings:
        return Binding(*MODEL_RULES["embedding.word_embeddings.weight"], is_copy=True)
    return Binding(*MODEL_RULES[name])
