"""Keep the best groups of recent steps, to stand in for groups whose rewards are all equal."""

import random
import statistics

from offbeat.configs.schema import Config
from offbeat.launch.control.batch import HeldGroup


def admission_lag(config: Config) -> int:
    """A stored group obeys the lag bound too, so fresh ones leave it half."""
    max_lag = config.staleness.max_lag
    return max_lag // 2 if config.method.filter.replay else max_lag


class GroupStore:
    """Actors go on holding the stored groups."""

    def __init__(self, config: Config) -> None:
        self.groups: list[HeldGroup] = []
        self._size, self._max_lag = config.method.filter.replay, config.staleness.max_lag
        self._seed = config.train.seed

    def substitute(self, groups: list[HeldGroup], step: int) -> list[HeldGroup]:
        """Each stored group trains at most once in a step."""
        spare = [group for group in self.groups if not group.actor.handle.cause]
        rng, chosen = random.Random(f"{self._seed}/{step}"), []
        for group in groups:
            if spare and len(group.summary.episodes) > 1 and group.summary.is_flat:
                (place,) = rng.choices(range(len(spare)), [*map(_merit, spare)])
                group = spare.pop(place)
            chosen.append(group)
        return chosen

    def renew(self, fresh: list[HeldGroup], step: int) -> list[HeldGroup]:
        """After a step. Gives the groups that are no longer needed."""
        if not self._size:
            return fresh
        known = [*self.groups, *fresh]
        usable = [
            group
            for group in known
            if not group.actor.handle.cause
            and group.oldest_version is not None
            and step - group.oldest_version <= self._max_lag
            and _merit(group) > 0
        ]
        self.groups = sorted(usable, key=lambda g: (-_merit(g), g.group_id))[: self._size]
        stored = {group.group_id for group in self.groups}
        return [group for group in known if group.group_id not in stored]


def _merit(group: HeldGroup) -> float:
    """The rewards' deviation times the sum of the normalised advantages' sizes."""
    rewards = [episode.reward for episode in group.summary.episodes]
    mean = statistics.mean(rewards)  # which is exact, so equal rewards give 0
    return sum(abs(reward - mean) for reward in rewards)
