"""Fits, saves and loads a router. Its file is safetensors, with the kind in the metadata."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from offbeat.configs.embedding import DEFAULT_EMBEDDING
from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.paths import user_path
from offbeat.router.kinds import EMBEDDING_KINDS, PLAIN_KINDS, Scorer, Weights, digests, make_kind
from offbeat.router.outcomes import Outcomes
from offbeat.runtime.files import write_whole

FORMAT_VERSION = 1
_FOLDS = 10  # the more, the closer a fold's router is to the whole one


@dataclass(frozen=True)
class FittedRouter:
    """Scores each prompt from 0 to 1 by how much it needs the strong model."""

    kind_name: str
    kind: Scorer
    embedding: str
    weights: Weights
    # Scores of its own prompts would be spread too widely, so these are from held-out folds.
    held_out: np.ndarray
    seen: np.ndarray  # each of those prompts' digest

    @classmethod
    def fit(cls, kind_name: str, embedding: str, outcomes: Outcomes) -> "FittedRouter":
        kind = make_kind(kind_name, embedding)
        rows = kind.describe(outcomes.prompts)
        held_out = held_out_scores(kind, rows, outcomes, outcomes.folds(_FOLDS))
        weights = kind.fit(rows, outcomes.scaled())
        embedding = str(path.absolute()) if (path := user_path(embedding)).is_dir() else embedding
        return cls(kind_name, kind, embedding, weights, held_out, digests(outcomes.prompts))

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "FittedRouter":
        """Load a router's file, or name a kind that needs no fitting. A file never runs code."""
        if (name := str(name)) in ("random", "length") or ".py:" in name:
            return cls(name, make_kind(name, ""), "", {}, np.empty(0), digests([]))
        paths = user_path(name), user_path(f"{name}.router")
        if not (path := next((path for path in paths if path.is_file()), None)):
            is_kind = name in PLAIN_KINDS or name in EMBEDDING_KINDS
            hint = f" Make one with: offbeat route fit --kind {name}" * is_kind
            raise ConfigError(f"No router's file is at {name}.{hint}")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                about = file.metadata() or {}
            if int(about["offbeat_router"]) > FORMAT_VERSION:
                raise DataError(f"{path} has a newer format. Upgrade offbeat.")
            kind_name, arrays = about["kind"], safetensors.numpy.load_file(path)
            if kind_name not in PLAIN_KINDS | EMBEDDING_KINDS:
                raise ValueError(f"its kind is {kind_name:.50}")
            embedding = about.get("embedding", DEFAULT_EMBEDDING)
            held_out, seen = arrays.pop("held_out"), arrays.pop("seen")
            kind = make_kind(kind_name, embedding)
            router = cls(kind_name, kind, embedding, arrays, held_out, seen)
            router.score(["Are its arrays whole?"])
        except (safetensors.SafetensorError, LookupError, ValueError) as error:
            raise DataError(f"{path} is no router of `offbeat route fit`: {error!r}") from None
        return router

    def save(self, path: Path) -> None:
        about = {"offbeat_router": str(FORMAT_VERSION), "kind": self.kind_name}
        about |= {"embedding": self.embedding} if self.kind_name in EMBEDDING_KINDS else {}
        arrays = self.weights | {"held_out": self.held_out, "seen": self.seen}
        whole = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, safetensors.numpy.save(whole, about))

    def score(self, prompts: Sequence[str]) -> np.ndarray:
        return self.kind.score(self.weights, self.kind.describe(prompts))

    def score_as_unseen(self, prompts: Sequence[str]) -> np.ndarray:
        """Score prompts. Those that the router was fitted on get their held-out scores."""
        known = dict(zip(self.seen.tolist(), self.held_out.tolist(), strict=True))
        scores = np.array([known.get(digest, np.nan) for digest in digests(prompts).tolist()])
        if new := np.flatnonzero(np.isnan(scores)).tolist():
            scores[new] = self.score([prompts[row] for row in new])
        return scores


def short_name(given: str | os.PathLike[str]) -> str:
    """The router's NAME in the model name router-NAME-THRESHOLD."""
    text = str(given)
    return text.rpartition(":")[2] if ".py:" in text else Path(text).stem


def is_router_file(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return "offbeat_router" in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def held_out_scores(kind: Scorer, rows: Any, outcomes: Outcomes, folds: np.ndarray) -> np.ndarray:
    scores, targets = np.empty(len(folds)), outcomes.scaled()
    for fold in np.unique(folds):
        held = folds == fold
        scores[held] = kind.score(kind.fit(rows[~held], targets[~held]), rows[held])
    return scores
