"""Measures when each engine was busy. Actors do this, since only they see requests end."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

Span = tuple[float, float]


class OpenRequests:
    """Records the spans of time in which an engine had at least one request from this actor."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()
        self._since: dict[str, float] = {}
        self._spans: dict[str, list[Span]] = defaultdict(list)

    def open(self, engine: str) -> None:
        self._open[engine] += 1
        if self._open[engine] == 1:
            self._since[engine] = time.monotonic()

    def close(self, engine: str) -> None:
        self._open[engine] -= 1
        if not self._open[engine]:
            self._spans[engine].append((self._since.pop(engine), time.monotonic()))

    def take_spans(self) -> dict[str, list[Span]]:
        """The spans since the last call. They count from now, so hosts need no common clock."""
        now, spans, self._spans = time.monotonic(), self._spans, defaultdict(list)
        for engine, since in self._since.items():
            spans[engine].append((since, now))
        self._since = dict.fromkeys(self._since, now)
        return {engine: [(a - now, b - now) for a, b in held] for engine, held in spans.items()}


def union(spans: Iterable[Span], within: Span) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted((max(a, within[0]), min(b, within[1])) for a, b in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return merged


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
