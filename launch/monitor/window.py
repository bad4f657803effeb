"""Statistics over the metrics of a run's recent steps, for the detectors."""

import math
import statistics
from collections import deque

from offbeat.launch.storage.run_folder import Metrics

STEPS = 20
_EARLY_STEPS = 3


class Window:
    """The last STEPS lines of metrics. A missing metric is NaN, which compares as false."""

    def __init__(self) -> None:
        self.lines: deque[Metrics] = deque(maxlen=STEPS)
        self._first: list[Metrics] = []
        self._latest: Metrics = {}

    def add(self, line: Metrics) -> None:
        self.lines.append(line)
        self._latest |= {name: value for name, value in line.items() if value is not None}
        if len(self._first) < _EARLY_STEPS:
            self._first.append(line)

    def values(self, name: str) -> list[float]:
        return _values([*self.lines], name)

    def mean(self, name: str) -> float:
        return _mean(self.values(name))

    def early(self, name: str) -> float:
        """The mean over the run's first steps."""
        return _mean(_values(self._first, name))

    def late(self, name: str) -> float:
        """The mean over the newer half of the window, or else the last value seen."""
        seen = self._latest.get(name)
        return _mean(self.halves(name)[1] or ([] if seen is None else [seen]))

    def halves(self, name: str) -> tuple[list[float], list[float]]:
        lines, middle = [*self.lines], len(self.lines) // 2
        return _values(lines[:middle], name), _values(lines[middle:], name)

    def stays_above(self, name: str, limit: float) -> bool:
        return all(_mean(half) > limit for half in self.halves(name))

    def stays_below(self, name: str, limit: float) -> bool:
        return all(_mean(half) < limit for half in self.halves(name))

    def rises(self, name: str) -> bool:
        return _has_risen(*self.halves(name))

    def has_risen_since_start(self, name: str) -> bool:
        return _has_risen(_values(self._first, name), self.halves(name)[1])

    def share_of_time(self, phase: str) -> float:
        return sum(self.values(f"time/{phase}")) / (sum(self.values("time/step")) or math.nan)


def _values(lines: list[Metrics], name: str) -> list[float]:
    return [value for line in lines if (value := line.get(name)) is not None]


def _mean(values: list[float]) -> float:
    return statistics.fmean(values) if values else math.nan


def spread(values: list[float]) -> float:
    """The standard deviation. `statistics.pstdev` is exact, and many times slower."""
    centre = _mean(values)
    return math.sqrt(_mean([(value - centre) * (value - centre) for value in values]))


def _has_risen(before: list[float], after: list[float]) -> bool:
    """Whether the mean has risen by more than the standard error of the difference."""
    error = math.hypot(*(spread(half) / math.sqrt(len(half) or 1) for half in (before, after)))
    return _mean(after) - _mean(before) > error
