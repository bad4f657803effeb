"""Add up a step's metrics where they are computed, and read them from the GPU once."""

from collections import Counter

import torch
from torch import Tensor

from offbeat.trainer.objective.tokens import Metrics


class MetricTally:
    """A step's running metrics. Each is a sum, which is divided by its weight if it has one."""

    def __init__(self) -> None:
        self.sums: Counter[str] = Counter()
        self.weights: Counter[str] = Counter()
        self._unread: dict[torch.device, dict[str, Tensor]] = {}

    def add(self, metrics: Metrics) -> None:
        for name, metric in metrics.items():
            values, weights = metric if isinstance(metric, tuple) else (metric, None)
            values = values.detach().double()
            weights = torch.ones_like(values) if weights is None else weights.double()
            self._keep(name, torch.stack([(values * weights).sum(), weights.sum()]))

    def add_sum(self, name: str, value: Tensor) -> None:
        """Add to a metric's sum alone, where its weight is counted on the host."""
        self._keep(name, torch.nn.functional.pad(value.detach().double()[None], (0, 1)))

    def read(self) -> "MetricTally":
        """Bring `sums` and `weights` up to date. This waits for the device."""
        for totals in self._unread.values():
            rows = torch.stack([*totals.values()]).tolist()
            for name, (total, weight) in zip(totals, rows, strict=True):
                self.sums[name] += total
                self.weights[name] += weight
        self._unread.clear()
        return self

    def _keep(self, name: str, pair: Tensor) -> None:
        totals = self._unread.setdefault(pair.device, {})
        totals[name] = totals[name] + pair if name in totals else pair
