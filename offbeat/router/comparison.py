"""`offbeat route eval`: compares routers on prompts that they weren't fitted on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from offbeat.configs.errors import ConfigError, DataError
from offbeat.output import Say
from offbeat.router.fitted import FittedRouter, held_out_scores, short_name
from offbeat.router.kinds import EMBEDDING_KINDS, PLAIN_KINDS, make_kind
from offbeat.router.measures import SHARES, Curve
from offbeat.router.outcomes import Outcomes
from offbeat.runtime.files import writing


class Measured(Struct, frozen=True):
    """One router's quality, in the measures that measures.py defines."""

    router: str
    apgr: float
    cpt50: float
    cpt80: float
    quality: list[float]  # the mean outcome, at strong shares of 0, 0.1, ..., 1


def measure(name: str, scores: np.ndarray, outcomes: Outcomes) -> Measured:
    curve = Curve.of(scores, gains := outcomes.strong - outcomes.weak)
    quality = outcomes.weak.mean() + curve.pgr * gains.mean()
    return Measured(name, curve.apgr, curve.cpt(0.5), curve.cpt(0.8), quality.tolist())


def has_gap(outcomes: Outcomes) -> bool:
    return bool((outcomes.strong - outcomes.weak).mean() > 1e-12)


def compare(
    outcomes: Outcomes, names: Sequence[str], embedding: str, folds: np.ndarray, say: Say
) -> list[Measured]:
    """Measure the named routers or, with no `names`, each kind that can run here."""
    if not has_gap(outcomes):
        raise DataError(
            f"The strong model scores {outcomes.strong.mean():.3f} and the weak one "
            f"{outcomes.weak.mean():.3f}, so there is no gap to recover. Are they swapped?"
        )
    results: list[Measured] = []
    embedded: Any = None
    for name in names or [*PLAIN_KINDS, *EMBEDDING_KINDS]:
        if name not in PLAIN_KINDS | EMBEDDING_KINDS:
            scores = FittedRouter.open(name).score_as_unseen(outcomes.prompts)
            label = short_name(name) if ".py:" in name else Path(name).name
            results.append(measure(label, scores, outcomes))
            continue
        try:
            kind = make_kind(name, embedding)
        except ConfigError as error:
            if names:
                raise
            say(f"Left out {name}. {error}")
            continue
        if name in EMBEDDING_KINDS and embedded is None:
            say(f"Embedding {len(outcomes.prompts):,} prompts.")
            embedded = kind.describe(outcomes.prompts)
        rows = embedded if name in EMBEDDING_KINDS else kind.describe(outcomes.prompts)
        results.append(measure(name, held_out_scores(kind, rows, outcomes, folds), outcomes))
    return results


def table(results: list[Measured]) -> str:
    width = max(len("router"), *(len(result.router) for result in results))
    weak, *_, strong = results[0].quality
    title = f"The weak model scores {weak:.3f}, and the strong one {strong:.3f}."
    rows = (f"{r.router:{width}}  {r.apgr:.3f}  {r.cpt50:8.1%}  {r.cpt80:8.1%}" for r in results)
    return "\n".join([title, f"{'router':{width}}   APGR  CPT(50%)  CPT(80%)", *rows])


def plot(results: list[Measured], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        for result in results:
            label = f"{result.router} (APGR {result.apgr:.3f})"
            axes.plot(100 * SHARES, result.quality, marker=".", label=label)
        axes.set(xlabel="Cost: calls of the strong model, %", ylabel="Quality: mean score")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
