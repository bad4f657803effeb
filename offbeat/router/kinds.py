"""The kinds of router. A score from 0 to 1 is the strong model's win rate, with a tie as half.

A kind describes prompts as rows of a matrix, once. Fitting and scoring then take any of its rows.
"""

import functools
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offbeat.configs.errors import ConfigError, RunError
from offbeat.configs.extras import require
from offbeat.rollout.user_code.named_code import load_users

Weights = dict[str, np.ndarray]

_TEXT_CHARS = 32_000


class Scorer:
    """The base class of a kind of router. By default it learns nothing: a row is its score."""

    def describe(self, prompts: Sequence[str]) -> Any:
        raise NotImplementedError

    def fit(self, rows: Any, scores: np.ndarray) -> Weights:
        """Learn weights. `scores` is [rows, 2]: the weak and the strong model's, from 0 to 1."""
        return {}

    def score(self, weights: Weights, rows: Any) -> np.ndarray:
        return rows


class Random(Scorer):
    """Scores by the prompt's hash, so that a prompt always goes the same way."""

    def describe(self, prompts: Sequence[str]) -> np.ndarray:
        return digests(prompts) / 2.0**64


class Length(Scorer):
    """Scores longer prompts higher."""

    def describe(self, prompts: Sequence[str]) -> np.ndarray:
        return np.array([len(prompt) / (len(prompt) + 500) for prompt in prompts])


class Own(Scorer):
    """Scores with the user's own function, named as FILE.py:FUNCTION."""

    def __init__(self, name: str) -> None:
        self._name, self._function = name, load_users("router", name)

    def describe(self, prompts: Sequence[str]) -> np.ndarray:
        return np.array([*map(self._one, prompts)])

    def _one(self, prompt: str) -> float:
        try:
            score = float(self._function(prompt))
        except Exception as error:
            raise RunError(f"{self._name} failed on {prompt!r:.80}: {error!r}") from error
        if not 0 <= score <= 1:
            raise RunError(f"{self._name} gave {score} for {prompt!r:.80}. Scores are from 0 to 1.")
        return score


class Text(Scorer):
    """Ridge regression on TF-IDF of words and word pairs, length and the count of numbers."""

    _SIZES = 2  # the leading columns, which are no words

    def __init__(self) -> None:
        require("scikit-learn", "The text router", "sklearn")
        from sklearn.feature_extraction.text import HashingVectorizer

        self._count_words = HashingVectorizer(
            n_features=2**18,
            token_pattern=r"\w+|[^\w\s]",
            ngram_range=(1, 2),
            alternate_sign=False,
            norm=None,
        ).transform

    def describe(self, prompts: Sequence[str]) -> Any:
        from scipy import sparse

        texts = [prompt[:_TEXT_CHARS] for prompt in prompts]
        words = self._count_words(texts)
        words.data = 1 + np.log(words.data)
        sizes = np.log1p([[len(text), len(re.findall(r"\d+", text))] for text in texts])
        return sparse.hstack([sizes, words], "csr")

    def fit(self, rows: Any, scores: np.ndarray) -> Weights:
        from sklearn.linear_model import Ridge

        holders = rows[:, self._SIZES :].getnnz(axis=0)
        weights = {"rarity": 1 + np.log((1 + rows.shape[0]) / (1 + holders))}
        penalty = min(10, rows.shape[0] / 200)  # the full one would flatten a small set's signal
        ridge = Ridge(penalty).fit(self._weighted(weights, rows), _wins(scores))
        return weights | {"slopes": ridge.coef_, "bias": np.array([ridge.intercept_])}

    def score(self, weights: Weights, rows: Any) -> np.ndarray:
        return (self._weighted(weights, rows) @ weights["slopes"] + weights["bias"]).clip(0, 1)

    def _weighted(self, weights: Weights, rows: Any) -> Any:
        from scipy import sparse
        from sklearn.preprocessing import normalize

        words = rows[:, self._SIZES :]
        words.data *= weights["rarity"][words.indices]
        return sparse.hstack([rows[:, : self._SIZES], normalize(words)], "csr")


class _Embedding(Scorer):
    def __init__(self, embedding: str) -> None:
        self._embed = _embedder(embedding)

    def describe(self, prompts: Sequence[str]) -> np.ndarray:
        return self._embed(prompts)


class SimilarityWeighted(_Embedding):
    """A Bradley-Terry ranking in which similar prompts count more.

    For two models, its maximum likelihood is the weighted mean of the wins.
    """

    _SHARPNESS, _CELLS = 10.0, 1 << 24  # of a block of similarities

    def fit(self, rows: np.ndarray, scores: np.ndarray) -> Weights:
        return {"known": rows, "wins": _wins(scores).astype(np.float32)}

    def score(self, weights: Weights, rows: np.ndarray) -> np.ndarray:
        blocks = math.ceil(len(rows) * len(weights["known"]) / self._CELLS)
        says = (
            np.exp(self._SHARPNESS * b @ weights["known"].T) for b in np.array_split(rows, blocks)
        )
        return np.concatenate([say @ weights["wins"] / say.sum(1) for say in says])


class Factorised(_Embedding):
    """Matrix factorisation: P(m is right) = sigmoid(models[m] . projection @ vector + bias[m])."""

    _RANK, _PENALTY = 2, 2.0  # two models need no higher rank

    def fit(self, rows: np.ndarray, scores: np.ndarray) -> Weights:
        import torch

        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        factors = [0.1 * draw(rows.shape[1], self._RANK), 0.1 * draw(self._RANK, 2)]
        learned = [tensor.requires_grad_() for tensor in (*factors, torch.zeros(2))]
        inputs, targets = torch.from_numpy(rows), torch.from_numpy(scores).float()
        search = torch.optim.LBFGS(learned, max_iter=300, line_search_fn="strong_wolfe")

        def loss() -> torch.Tensor:
            search.zero_grad()
            logits = inputs @ factors[0] @ factors[1] + learned[2]
            misses = torch.binary_cross_entropy_with_logits(logits, targets).sum()
            size = sum(factor.square().sum() for factor in factors)
            total = (misses + self._PENALTY * size) / len(rows)
            total.backward()
            return total

        search.step(loss)
        arrays = (tensor.detach().numpy() for tensor in learned)
        return dict(zip(("projection", "models", "bias"), arrays, strict=True))

    def score(self, weights: Weights, rows: np.ndarray) -> np.ndarray:
        logits = rows @ weights["projection"] @ weights["models"] + weights["bias"]
        return _wins(1 / (1 + np.exp(-logits)))


PLAIN_KINDS = {"random": Random, "length": Length, "text": Text}
EMBEDDING_KINDS = {"sw_ranking": SimilarityWeighted, "mf": Factorised}


def make_kind(name: str, embedding: str) -> Scorer:
    if name in PLAIN_KINDS:
        return PLAIN_KINDS[name]()
    if name in EMBEDDING_KINDS:
        return EMBEDDING_KINDS[name](embedding)
    if ".py:" not in name:
        known = ", ".join([*PLAIN_KINDS, *EMBEDDING_KINDS])
        raise ConfigError(f"No kind of router is {name}. Use {known} or FILE.py:FUNCTION.")
    return Own(name)


def digests(prompts: Sequence[str]) -> np.ndarray:
    hashed = (hashlib.blake2b(p.encode(errors="replace"), digest_size=8).digest() for p in prompts)
    return np.frombuffer(b"".join(hashed), "<u8")


def _wins(scores: np.ndarray) -> np.ndarray:
    return (1 + scores[:, 1] - scores[:, 0]) / 2


@functools.cache
def _embedder(name: str) -> Callable[[Sequence[str]], np.ndarray]:
    from offbeat.router.embedder import Embedder

    return Embedder(name)
