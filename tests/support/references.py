"""What transformers and peft say of routing and adapters, with none of offbeat's code."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.tiny import forced_experts, load_reference


def make_adapter(folder, base, seed, targets):
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    get_peft_model(load_reference(base), config).save_pretrained(folder)
    return folder


def with_adapter(base, folder):
    return PeftModel.from_pretrained(load_reference(base), folder)


@torch.no_grad()
def chosen_experts(model, tokens):
    """By layer: [tokens, experts per token]."""
    with forced_experts(model, None) as choices:
        model(torch.tensor([tokens]))
    return {layer: own.numpy() for layer, (own, _) in choices.items()}
