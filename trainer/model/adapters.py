"""A LoRA adapter's tensors and config, as PEFT names them. This needs no torch."""

import math
from typing import Any

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.lora import ATTENTION, MLP, LoraConfig
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import tensor_shapes


def check_lora(model: Architecture, lora: LoraConfig) -> None:
    if not lora.rank:
        return
    if not model.attention.HAS_LORA:
        kind = model.attention.kind
        raise ConfigError(f"lora.rank is set, and offbeat has no LoRA for {kind} attention.")
    for target in set(lora.targets) - set(_adaptable(model)):
        raise ConfigError(
            f"lora.targets holds {target}, and offbeat has no LoRA for the MLPs of a model with "
            f"experts. Use any of {', '.join(_adaptable(model))}."
        )


def adapter_targets(model: Architecture, lora: LoraConfig) -> list[str]:
    return [name for name in _adaptable(model) if name in lora.targets or not lora.targets]


def adapter_name(weight: str, factor: str) -> str:
    """PEFT's name for factor "A" or "B" of a Hugging Face weight."""
    return f"base_model.model.{weight.removesuffix('.weight')}.lora_{factor}.weight"


def adapter_shapes(model: Architecture, lora: LoraConfig) -> dict[str, list[int]]:
    endings = tuple(f".{target}.weight" for target in adapter_targets(model, lora))
    shapes = {}
    for name, shape in tensor_shapes(model).items():
        if name.endswith(endings):
            shapes[adapter_name(name, "A")] = [lora.rank, shape[1]]
            shapes[adapter_name(name, "B")] = [shape[0], lora.rank]
    return shapes


def adapter_parameter_count(model: Architecture, lora: LoraConfig) -> int:
    return sum(map(math.prod, adapter_shapes(model, lora).values()))


def adapter_config(model: Architecture, lora: LoraConfig, base_path: str) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_path,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": adapter_targets(model, lora),
    }


def _adaptable(model: Architecture) -> tuple[str, ...]:
    """The projections that LoRA may target. PEFT and SGLang would apply MLP names to experts."""
    return ATTENTION if model.experts else ATTENTION + MLP
