"""Run a transformers model on the new tokens of many requests at once."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from offbeat.rollout.engines.embedded.adapters import Adapters
from offbeat.rollout.engines.embedded.attention import IMPLEMENTATION, StepPlan, TokenRun

ROUTING_BIAS = "e_score_correction_bias"

_SCORED_ROWS = 256
_CPU_CACHE_BYTES = 2 << 30
_GPU_CACHE_SHARE = 0.25  # of the free memory, since a learner may share the GPU


class CachedModel:
    """A transformers model, with a KV cache that has one slot for each token."""

    def __init__(
        self, folder: Path, dtype: str, device: str, cache_tokens: int | None, dummy: bool = False
    ) -> None:
        """Load the model. With `dummy`, the weights are random until a sync."""
        self.device, self.dtype = torch.device(device), getattr(torch, dtype)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
        options = {"dtype": self.dtype, "attn_implementation": IMPLEMENTATION}
        if dummy:
            config = AutoConfig.from_pretrained(folder)
            self.module = AutoModelForCausalLM.from_config(config, **options)
        else:
            # On a GPU it would otherwise fetch kernels from the hub.
            self.module = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)
        for name, buffer in self.module.named_buffers():
            if name.endswith(ROUTING_BIAS):  # which older transformers builds in the run's dtype
                buffer.data = buffer.float()
        self.module.to(self.device).eval().requires_grad_(False)
        self.config = self.module.config
        self.context_tokens = self.config.max_position_embeddings
        if (rope := self.config.rope_parameters)["rope_type"] == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings") or self.context_tokens
            self.context_tokens = max(self.context_tokens, int(rope["factor"] * original))
        self.adapters = Adapters(self.module)
        self._allocate(cache_tokens)
        for index, layer in enumerate(self.module.model.layers):
            if hasattr(layer.mlp, "experts"):
                layer.mlp.gate.register_forward_hook(functools.partial(self._note_choices, index))

    def _allocate(self, cache_tokens: int | None) -> None:
        layers, attention = len(self.module.model.layers), self.module.model.layers[0].self_attn
        if hasattr(attention, "v_head_dim"):  # latent attention, which is cached head by head
            heads, sizes = attention.num_heads, (attention.qk_head_dim, attention.v_head_dim)
        else:
            heads, sizes = self.config.num_key_value_heads, (attention.head_dim,) * 2
        choices = (layers, getattr(self.config, "num_experts_per_tok", 0))
        if cache_tokens is None:
            budget = _CPU_CACHE_BYTES
            if self.device.type == "cuda":
                budget = int(torch.cuda.mem_get_info(self.device)[0] * _GPU_CACHE_SHARE)
            token_bytes = layers * heads * sum(sizes) * self.dtype.itemsize + 2 * math.prod(choices)
            cache_tokens = min(budget // token_bytes, 1 << 20)
        self.cache_tokens = cache_tokens
        self._keys, self._values = (
            torch.empty(layers, cache_tokens, heads, size, dtype=self.dtype, device=self.device)
            for size in sizes
        )
        self._choices = torch.zeros(cache_tokens, *choices, dtype=torch.int16, device=self.device)

    def _note_choices(self, layer: int, router: Any, inputs: Any, out: tuple[Tensor, ...]) -> None:
        self._choices[self._step.written, layer] = out[-1].to(torch.int16)

    def routed_experts(self, slots: list[int]) -> np.ndarray:
        """The experts chosen when these slots were filled: [slots, layers, experts per token]."""
        return self._choices[slots].cpu().numpy()

    @torch.no_grad()
    def logits(self, runs: list[TokenRun]) -> Tensor:
        """Fill the runs' slots, and give the float32 logits after each run: [runs, vocabulary].

        A run may attend to slots that another run of the same call fills.
        """
        hidden, ends = self._hidden(runs)
        return self.adapters.logits(hidden[[end - 1 for end in ends]], [r.adapter for r in runs])

    @torch.no_grad()
    def logprobs(self, runs: list[TokenRun], counts: list[int]) -> Iterator[Iterator[Tensor]]:
        """Yield the log-probs after each run's last `counts` tokens, in chunks of rows."""
        hidden, ends = self._hidden(runs)
        for run, end, count in zip(runs, ends, counts, strict=True):
            chunks = hidden[end - count : end].split(_SCORED_ROWS)
            yield (self.adapters.logits(c, [run.adapter] * len(c)).log_softmax(-1) for c in chunks)

    def _hidden(self, runs: list[TokenRun]) -> tuple[Tensor, list[int]]:
        """The states of all new tokens, and where each run's end among them."""
        order = sorted(range(len(runs)), key=lambda index: runs[index].adapter)
        runs = [runs[index] for index in order]
        tokens = [token for run in runs for token in run.tokens]
        positions = [p for r in runs for p in range(len(r.slots) - len(r.tokens), len(r.slots))]
        self._step = StepPlan(runs, self._keys, self._values)
        self.adapters.select(runs)
        hidden = self.module.model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            use_cache=False,
            step=self._step,
        ).last_hidden_state[0]
        ends = itertools.accumulate(len(run.tokens) for run in runs)
        return hidden, [end for _, end in sorted(zip(order, ends, strict=True))]
