"""Call a user's own advantage or loss, and check what it returns."""

import inspect
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from offbeat.configs.errors import ConfigError, RunError
from offbeat.trainer.objective.tokens import Metrics, Tokens

MAX_METRICS = 256


class Custom:
    """The user's `advantage` and `loss` functions, if any. Each gets the params that it names."""

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]] = {}, params: Mapping[str, Any] = {}
    ) -> None:
        self._functions = functions
        self._params = {kind: _taken(kind, f, params) for kind, f in self._functions.items()}
        for name in set(params).difference(*self._params.values()):
            raise ConfigError(f"method.custom.params.{name} is an argument of no custom function.")

    def advantages(self, t: Tokens) -> tuple[Tensor, Metrics]:
        """Call the user's function on one group at a time, so that the layout can't matter."""
        advantages, parts = torch.zeros(len(t), dtype=torch.float64), defaultdict(list)
        groups, order = t.samples.groups.sort(stable=True)
        starts = t.samples.lengths.cumsum(0) - t.samples.lengths
        for chosen in order.split(groups.unique_consecutive(return_counts=True)[1].tolist()):
            spans = zip(starts[chosen].tolist(), t.samples.lengths[chosen].tolist(), strict=True)
            index = torch.cat([torch.arange(start, start + length) for start, length in spans])
            if not len(index):
                continue
            group = t.take(index, chosen)
            values, metrics = self._call("advantage", group, (len(group), len(chosen)))
            values = values if len(values) == len(group) else values[group.sample]
            advantages[index] = values.detach().double()
            for name, value in metrics.items():
                parts[name].append(value)
        return advantages, {name: torch.cat(values) for name, values in parts.items()}

    def losses(self, t: Tokens) -> tuple[Tensor, Metrics]:
        if not len(t):
            return t.logprobs, {}
        losses, metrics = self._call("loss", t, (len(t),))
        if t.logprobs.requires_grad and not losses.requires_grad:
            raise RunError("method.custom.loss has no gradient. Compute it from tokens.logprobs.")
        return losses, {**metrics}

    def _call(
        self, kind: str, t: Tokens, sizes: tuple[int, ...]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        try:
            result = self._functions[kind](t, **self._params[kind])
            values, named = result if isinstance(result, tuple) else (result, {})
            metrics = {
                f"custom/{name}": torch.as_tensor(value).detach().double().flatten()
                for name, value in named.items()
            }
        except Exception:
            raise RunError(f"method.custom.{kind} failed.\n{traceback.format_exc()}") from None
        if not (torch.is_tensor(values) and values.ndim == 1 and len(values) in sizes):
            got = f"shape {[*values.shape]}" if torch.is_tensor(values) else type(values).__name__
            each = "token" if kind == "loss" else "token or sample"
            raise RunError(
                f"method.custom.{kind} must return a tensor with a value for each {each}, here "
                f"{' or '.join(map(str, sizes))}, and not {got}."
            )
        if len(metrics) > MAX_METRICS:
            raise RunError(f"method.custom.{kind} returned more than {MAX_METRICS} metrics.")
        return values, metrics


def _taken(kind: str, function: Callable[..., Any], params: Mapping[str, Any]) -> dict[str, Any]:
    try:
        signature = inspect.signature(function)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        taken = {k: v for k, v in params.items() if takes_all or k in signature.parameters}
        signature.bind(None, **taken)
    except TypeError as error:
        raise ConfigError(
            f"method.custom.{kind} can't be called with the tokens and method.custom.params: "
            f"{error}."
        ) from None
    return taken
