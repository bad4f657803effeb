"""Stop a run in which too many episodes fail (`rollout.max_failure_rate`)."""

from collections import deque

from offbeat.configs.errors import RunError
from offbeat.configs.sections.rollout import RolloutConfig
from offbeat.configs.sections.train import TrainConfig
from offbeat.rollout.records import GroupSummary

_FEWEST_EPISODES = 64  # a rate over fewer says little


class FailureWatch:
    """Judges the failure rate of recent episodes, in the order in which they started.

    Failures often return at once, so in the order of finishing they would seem to be the rule.
    """

    def __init__(self, train: TrainConfig, rollout: RolloutConfig) -> None:
        batch = train.prompts_per_step * rollout.samples_per_prompt
        self._limit = rollout.max_failure_rate
        self._enough = min(_FEWEST_EPISODES, batch * train.steps)
        self._recent: deque[bool] = deque(maxlen=max(batch, 2 * _FEWEST_EPISODES))
        self._failed = 0
        self._early: dict[int, GroupSummary] = {}
        self._judged = 0
        self.first_failure: str | None = None

    def add(self, number: int, summary: GroupSummary) -> None:
        """Take a finished group. Groups are numbered from 0 as they start."""
        self._early[number] = summary
        while self._judged in self._early:
            self._judge(self._early.pop(self._judged))
            self._judged += 1

    def _judge(self, summary: GroupSummary) -> None:
        if summary.failures and self.first_failure is None:
            self.first_failure = summary.failures[0]
        for failed in [False] * len(summary.episodes) + [True] * len(summary.failures):
            if len(self._recent) == self._recent.maxlen:
                self._failed -= self._recent[0]
            self._recent.append(failed)
            self._failed += failed
        seen = len(self._recent)
        if seen >= self._enough and self._failed > self._limit * seen:
            raise RunError(
                f"{self._failed} of the last {seen} episodes failed, above "
                f"rollout.max_failure_rate={self._limit:g}. "
                f"The first failure was at {self.first_failure}"
            )
