"""RouteLLM's measures of a router (arXiv 2406.18665), and the choice of a threshold."""

from dataclasses import dataclass

import numpy as np

SHARES = np.linspace(0, 1, 11)


@dataclass(frozen=True)
class Curve:
    """PGR, the part of the quality gap that is recovered, against the share of strong calls."""

    pgr: np.ndarray  # at SHARES

    @classmethod
    def of(cls, scores: np.ndarray, gains: np.ndarray) -> "Curve":
        """Build the curve. Prompts of equal score count as sent in random order, in expectation."""
        _, level, counts = np.unique(-scores, return_inverse=True, return_counts=True)
        shares = np.cumsum([0, *counts]) / len(scores)
        recovered = np.cumsum([0, *np.bincount(level, gains)])
        return cls(np.interp(SHARES, shares, recovered / recovered[-1]))

    @property
    def apgr(self) -> float:
        """The average PGR, which is the area under the curve."""
        return float(np.trapezoid(self.pgr, SHARES))

    def cpt(self, pgr: float) -> float:
        """The call-performance threshold: the first share of strong calls that reaches `pgr`."""
        end = int(np.argmax(self.pgr >= pgr))
        return float(np.interp(pgr, self.pgr[end - 1 : end + 1], SHARES[end - 1 : end + 1]))


def threshold_for(scores: np.ndarray, share: float) -> float:
    """The threshold, in few digits, at or above which the share of scores is nearest to `share`."""
    if share in (0, 1):
        return 1.1 if share == 0 else 0.0
    levels, counts = np.unique(scores.astype(float), return_counts=True)
    at_or_above = 1 - np.cumsum([0, *counts]) / len(scores)
    best = int(np.argmin(abs(at_or_above - share)))
    if best in (0, len(levels)):
        return 0.0 if best == 0 else 1.1
    below, above = levels[best - 1 : best + 1].tolist()
    rounded = (round((below + above) / 2, digits) for digits in range(5, 18))
    return next((value for value in rounded if below < value <= above), above)
