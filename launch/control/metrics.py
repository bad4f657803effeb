"""A step's line of metrics.jsonl. docs/run-folder.md explains each name."""

import contextlib
import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

from offbeat.launch.control.batch import Batch
from offbeat.trainer.update import UpdateStats

log = logging.getLogger(__name__)

Metrics = dict[str, float | None]


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._spent_s = dict.fromkeys(("wait", "update", "eval", "sync"), 0.0)
        self.sync_bytes = 0

    @contextlib.contextmanager
    def time(self, phase: str) -> Iterator[None]:
        log.info("phase %s", phase)  # so that the log of a stuck run says what it waits for
        start = time.perf_counter()
        yield
        self._spent_s[phase] += time.perf_counter() - start

    def metrics(self) -> Metrics:
        spent = {"step": time.perf_counter() - self._start, **self._spent_s}
        times = {f"time/{phase}": round(seconds, 4) for phase, seconds in spent.items()}
        return {"sync/bytes": self.sync_bytes, **times}


def step_metrics(batch: Batch, stats: UpdateStats) -> Metrics:
    """A mean over nothing, as in a step whose groups all failed, is None."""
    episodes, groups = batch.episodes, [group.summary for group in batch.groups]
    rewards = [episode.reward for episode in episodes]
    tokens = sum(episode.sampled_tokens for episode in episodes)
    version_sum = sum(episode.version_sum for episode in episodes)
    sums = dict(stats.sums)
    computed = int(sums.pop("tokens/computed", 0))
    signals = defaultdict(list)
    for episode in episodes:
        for name, value in episode.signals.items():
            signals[name].append(value)
    return {
        "step": batch.step,
        "reward/mean": mean(rewards),
        "reward/std": statistics.pstdev(rewards) if rewards else None,
        **{f"reward/{name}/mean": mean(values) for name, values in signals.items()},
        **dict.fromkeys(("loss", "entropy", "mismatch/kl")),
        **{name: total / tokens for name, total in sums.items()},
        **stats.expert_load,
        "grad_norm": mean(stats.grad_norms),
        "updates/skipped": sum(not math.isfinite(norm) for norm in stats.grad_norms),
        "lag/max": batch.max_lag,
        "lag/mean": batch.step - 1 - version_sum / tokens if tokens else None,
        "length/mean": mean([episode.sampled_tokens for episode in episodes]),
        "length/truncated": mean([episode.finish_reason == "length" for episode in episodes]),
        "groups/trained": len(batch.trained),
        "groups/failed": len(groups) - len(batch.trained),
        "groups/flat": sum(len({e.reward for e in g.summary.episodes}) == 1 for g in batch.trained),
        "episodes/trained": len(episodes),
        "episodes/failed": sum(len(group.failures) for group in groups),
        "requests/retried": sum(group.retries for group in groups),
        "tokens/trained": tokens,
        "tokens/total": sum(episode.tokens for episode in episodes),
        "tokens/computed": computed,
    }


def mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
