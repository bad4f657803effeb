"""The `model` section: the model to train."""

from typing import Literal

from offbeat.configs.sections.base import Section, Text


class ModelConfig(Section, frozen=True):
    path: Text | None = None
    """Hub name or folder of a [supported model](models.md) in safetensors. Default: required."""
    url: Text | None = None
    """An OpenAI-style server to [evaluate](evaluation.md#the-model). `model.path` is then its name
    for the model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`float32` or `bfloat16`; `auto` is bfloat16 on GPUs and float32 on a CPU."""
