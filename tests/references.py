"""What transformers and peft say of routing and adapters, with none of offbeat's code."""

import contextlib

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.tiny import load_reference


def make_adapter(folder, base, seed, targets):
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    get_peft_model(load_reference(base), config).save_pretrained(folder)
    return folder


def with_adapter(base, folder):
    return PeftModel.from_pretrained(load_reference(base), folder)


@contextlib.contextmanager
def _on_routers(model, hook):
    with contextlib.ExitStack() as stack:
        for index, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                stack.enter_context(
                    layer.mlp.gate.register_forward_hook(lambda _, x, out, n=index: hook(n, *out))
                )
        yield


@torch.no_grad()
def chosen_experts(model, tokens):
    """By layer: [tokens, experts per token]."""
    chosen = {}
    with _on_routers(
        model, lambda layer, logits, weights, ids: chosen.update({layer: ids.numpy()})
    ):
        model(torch.tensor([tokens]))
    return chosen
