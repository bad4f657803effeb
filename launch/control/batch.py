"""A step's batch as the controller knows it, and its split over updates and replicas."""

from collections.abc import Iterable
from dataclasses import dataclass

from offbeat.launch.fleet.members import LiveActor
from offbeat.rollout.records import EpisodeSummary, GroupSummary
from offbeat.trainer.objective.advantages import MIN_GROUP_SIZE


@dataclass(frozen=True)
class HeldGroup:
    actor: LiveActor
    summary: GroupSummary

    @property
    def group_id(self) -> int:
        return self.summary.group_id

    @property
    def trains(self) -> bool:
        return len(self.summary.episodes) >= MIN_GROUP_SIZE

    @property
    def tokens(self) -> int:
        return sum(episode.tokens for episode in self.summary.episodes)


@dataclass(frozen=True)
class Batch:
    step: int
    groups: list[HeldGroup]  # failed ones too

    @property
    def trained(self) -> list[HeldGroup]:
        return [group for group in self.groups if group.trains]

    @property
    def episodes(self) -> list[EpisodeSummary]:
        return [episode for group in self.trained for episode in group.summary.episodes]

    @property
    def by_actor(self) -> dict[LiveActor, list[HeldGroup]]:
        return by_actor(self.groups)

    @property
    def max_lag(self) -> int | None:
        return max((self.step - 1 - e.oldest_version for e in self.episodes), default=None)


def by_actor(groups: Iterable[HeldGroup]) -> dict[LiveActor, list[HeldGroup]]:
    held: dict[LiveActor, list[HeldGroup]] = {}
    for group in groups:
        held.setdefault(group.actor, []).append(group)
    return held


def split(tokens: list[int], minibatches: int, replicas: int) -> list[list[list[int]]]:
    """Group indices by replica and minibatch. The minibatches don't depend on the replicas."""
    shares: list[list[list[int]]] = [[[] for _ in range(minibatches)] for _ in range(replicas)]
    for minibatch in range(minibatches):
        loads = [0] * replicas
        for index in sorted(range(minibatch, len(tokens), minibatches), key=lambda i: -tokens[i]):
            lightest = loads.index(min(loads))
            shares[lightest][minibatch].append(index)
            loads[lightest] += tokens[index]
    return shares
