"""Follows an evaluation while it runs."""

import time

from offbeat.configs.errors import RunError
from offbeat.output import Say

_FEWEST_TO_JUDGE = 32  # episodes, while others are still to come
_PROGRESS_EVERY_S = 10


class EvalTally:
    """Counts finished tasks, prints progress, and stops an evaluation if too many episodes fail."""

    def __init__(self, samples: int, limit: float, done: int, total: int, say: Say) -> None:
        """`limit` is the share of episodes that may fail. None failed in the `done` tasks."""
        self._samples, self._limit = samples, limit
        self._tasks, self._total, self._failed, self._say = done, total, 0, say
        self._first_failure, self._said_at = "", time.monotonic()

    def add(self, failures: list[str]) -> None:
        self._tasks += 1
        self._failed += len(failures)
        if failures and not self._first_failure:
            self._first_failure = failures[0]
            self._say(f"warning An episode failed, and counts against the score. {failures[0]}")
        if time.monotonic() - self._said_at > _PROGRESS_EVERY_S:
            self._said_at = time.monotonic()
            self._say(f"{self._tasks:,} of {self._total:,} tasks")
        episodes = self._tasks * self._samples
        can_judge = self._tasks == self._total or episodes >= _FEWEST_TO_JUDGE
        if can_judge and self._failed > self._limit * episodes:
            raise RunError(
                f"{self._failed} of {episodes} episodes failed, which is above "
                f"rollout.max_failure_rate={self._limit:g}. The first: {self._first_failure}"
            )
