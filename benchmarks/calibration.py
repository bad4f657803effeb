"""Measure how far a router's share of strong calls is from its target, on held-out prompts.

Usage: python -m benchmarks.calibration OUTCOMES.csv [KIND ...]
Each of five folds is routed by a router and a threshold that come from the other four.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

from offbeat.configs.embedding import DEFAULT_EMBEDDING
from offbeat.router.fitted import FittedRouter
from offbeat.router.measures import threshold_for
from offbeat.router.outcomes import read_outcomes

TARGETS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])

if __name__ == "__main__":
    whole = read_outcomes(Path(sys.argv[1]), None, None, print)
    prompts, folds = np.array(whole.prompts, object), whole.folds(5, seed=1)
    for kind in sys.argv[2:] or ["text"]:
        strong_calls = np.zeros(len(TARGETS))
        for held in (folds == fold for fold in range(5)):
            rest = {"weak": whole.weak[~held], "strong": whole.strong[~held]}
            known = dataclasses.replace(whole, prompts=[*prompts[~held]], **rest)
            router = FittedRouter.fit(kind, DEFAULT_EMBEDDING, known)
            scores = router.score([*prompts[held]])
            strong_calls += [(scores >= threshold_for(router.held_out, t)).sum() for t in TARGETS]
        shares = strong_calls / len(prompts)
        miss = abs(shares - TARGETS).max()
        print(f"{kind}: {shares.round(3)} for {TARGETS}; at most {miss:.1%} off")
