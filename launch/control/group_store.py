"""A replay buffer of the best recent groups, to replace groups whose rewards are all equal."""

import random
import statistics

from offbeat.configs.sections.method import FilterConfig
from offbeat.configs.sections.staleness import StalenessConfig
from offbeat.launch.control.batch import HeldGroup


def admission_lag(staleness: StalenessConfig, filters: FilterConfig) -> int:
    """The lag that new groups may have. Stored groups obey the bound too, and get half of it."""
    return staleness.max_lag // 2 if filters.replay else staleness.max_lag


class GroupStore:
    """Keeps up to `size` trained groups for reuse. Their actors go on holding the tokens."""

    def __init__(self, size: int, max_lag: int, seed: int) -> None:
        self.groups: list[HeldGroup] = []
        self._size, self._max_lag, self._seed = size, max_lag, seed

    def substitute(self, groups: list[HeldGroup], step: int) -> list[HeldGroup]:
        """Replace each flat group with a stored one. No stored group trains twice in a step."""
        spare = [group for group in self.groups if not group.actor.handle.cause]
        rng, chosen = random.Random(f"{self._seed}/{step}"), []
        for group in groups:
            if spare and len(group.summary.episodes) > 1 and group.summary.is_flat:
                (place,) = rng.choices(range(len(spare)), [*map(_merit, spare)])
                group = spare.pop(place)
            chosen.append(group)
        return chosen

    def renew(self, fresh: list[HeldGroup], step: int) -> list[HeldGroup]:
        """Store the best groups after a step, and give those that are no longer needed."""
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
    """A group's worth: the sum of its advantages' sizes, before they are scaled."""
    rewards = [episode.reward for episode in group.summary.episodes]
    mean = statistics.mean(rewards)  # which is exact, so equal rewards give 0
    return sum(abs(reward - mean) for reward in rewards)
