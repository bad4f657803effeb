"""Samples the next token of a request in the embedded engine."""

import random
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

_GREEDY_BELOW = 1e-6  # as in SGLang


class SamplingParams(Struct, frozen=True, forbid_unknown_fields=True):
    """The `sampling_params` of a /generate request, under SGLang's names."""

    max_new_tokens: Annotated[int, Meta(ge=0)] = 128
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    stop_token_ids: frozenset[int] | None = None
    stop: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    ignore_eos: bool = False
    sampling_seed: int | None = None


class Distribution:
    """The next-token distribution of one row of logits. Requests that agree so far share it."""

    def __init__(self, logits: Tensor, temperature: float, top_p: float, top_k: int = -1) -> None:
        greedy = temperature < _GREEDY_BELOW
        self._logprobs = (logits if greedy else logits / temperature).log_softmax(-1)
        self._order: Tensor | None = None
        if greedy:
            self._order = logits.argmax()[None]
            self._cumulative = logits.new_ones(1, dtype=torch.float64)
            return
        probs = self._logprobs.exp()
        if top_p < 1 or top_k > 0:
            probs, self._order = probs.sort(descending=True)
            probs = probs[: top_k if top_k > 0 else None]
            probs = probs[~(probs.cumsum(0) - probs > top_p)]  # never empty, even of NaNs
        self._cumulative = probs.cumsum(0, dtype=torch.float64)

    def draw(self, rng: random.Random) -> tuple[int, float]:
        """A token and its log-prob, after temperature and before top-p, as SGLang reports it.

        One random number makes one token, so a seeded request doesn't depend on its neighbours.
        """
        point = rng.random() * self._cumulative[-1]
        index = int(torch.searchsorted(self._cumulative, point, right=True))
        index = min(index, len(self._cumulative) - 1)
        token = index if self._order is None else int(self._order[index])
        return token, float(self._logprobs[token])
