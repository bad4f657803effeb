"""Add a LoRA adapter into its base model's weights, one tensor at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from offbeat.configs.sections.lora import LoraConfig
from offbeat.trainer.model.adapters import adapter_name
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import tensor_shapes
from offbeat.trainer.model.source import SourceWeights


def merged_weights(
    base: Path, model: Architecture, adapter: Mapping[str, Tensor], lora: LoraConfig
) -> Iterator[tuple[str, Tensor]]:
    source = SourceWeights(base, model)
    for name in tensor_shapes(model):
        weight = source.part(name)[:]
        if name.endswith(".weight") and adapter_name(name, "A") in adapter:
            a, b = (adapter[adapter_name(name, factor)] for factor in "AB")
            weight = weight.float().addmm(b, a, alpha=lora.alpha / lora.rank)
        yield name, weight
