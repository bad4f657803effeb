"""LoRA adapters for the embedded engine. One batch may mix several, each on its own tokens."""

import functools
import itertools
import json
import re
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from offbeat.rollout.engines.embedded.attention import TokenRun

_FACTOR_A = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
_HEAD = "lm_head"  # it sees a few rows of each run, so no hook knows whose they are

Factors = dict[str, tuple[Tensor, Tensor]]  # by module: A and B, transposed


class Adapters:
    """Loads PEFT folders, and applies them through forward hooks. Bad requests raise ValueError."""

    def __init__(self, model: nn.Module) -> None:
        self._linears = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
        self._hooked: set[str] = set()
        self._loaded: dict[str, tuple[Factors, float]] = {}
        self._spans: list[tuple[slice, Factors, float]] = []

    def load(self, name: str, folder: Path) -> None:
        if name in self._loaded:
            raise ValueError(f"The adapter {name} is loaded already.")
        config = json.loads((folder / "adapter_config.json").read_bytes())
        factors = self._factors(load_file(folder / "adapter_model.safetensors"), config["r"])
        for module in factors.keys() - self._hooked - {_HEAD}:
            self._linears[module].register_forward_hook(functools.partial(self._add, module))
            self._hooked.add(module)
        self._loaded[name] = factors, config["lora_alpha"] / config["r"]

    def unload(self, name: str) -> None:
        del self._loaded[name]

    def select(self, runs: list[TokenRun]) -> None:
        """Notes which adapter applies to which tokens of the next forward pass."""
        self._spans, end = [], 0
        for name, alike in itertools.groupby(runs, lambda run: run.adapter):
            start, end = end, end + sum(len(run.tokens) for run in alike)
            if name:
                self._spans.append((slice(start, end), *self._loaded[name]))

    def logits(self, hidden: Tensor, names: list[str]) -> Tensor:
        """Applies the output head. `names` has the adapter of each row of `hidden`."""
        logits = self._linears[_HEAD](hidden)
        for name in filter(None, set(names)):
            factors, scale = self._loaded[name]
            if _HEAD in factors:
                rows, (a, b) = [row for row, n in enumerate(names) if n == name], factors[_HEAD]
                logits[rows] += scale * (hidden[rows] @ a) @ b
        return logits.float()

    def _factors(self, tensors: dict[str, Tensor], rank: int) -> Factors:
        factors = {}
        for match in filter(None, map(_FACTOR_A.fullmatch, list(tensors))):
            weight = self._linears[match[1]].weight
            a, b = tensors.pop(match[0]), tensors.pop(match[0].replace(".lora_A.", ".lora_B."))
            if (a.shape, b.shape) != ((rank, weight.shape[1]), (weight.shape[0], rank)):
                raise ValueError(f"The factors of {match[1]} don't fit it at rank {rank}.")
            factors[match[1]] = a.to(weight, copy=True).T, b.to(weight, copy=True).T
        if tensors:
            raise ValueError(f"The model has no place for {next(iter(tensors))}.")
        return factors

    def _add(self, module: str, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for span, factors, scale in self._spans:
            if module in factors:
                a, b = factors[module]
                output[0, span].addmm_(inputs[0][0, span] @ a, b, alpha=scale)
