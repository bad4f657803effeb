"""A step's batch as the controller knows it: summaries of groups, whose tokens are on actors."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from offbeat.configs.errors import RunError
from offbeat.launch.fleet.live_actor import LiveActor
from offbeat.rollout.records import EpisodeSummary, GroupSummary


class AllGroupsFiltered(RunError):
    """A filter left no group for a batch. Nothing is broken, so the run saves before it ends."""


@dataclass(frozen=True)
class HeldGroup:
    """A finished group's summary, and the actor that holds its tokens."""

    actor: LiveActor
    summary: GroupSummary

    @property
    def group_id(self) -> int:
        return self.summary.group_id

    @property
    def tokens(self) -> int:
        return sum(episode.tokens for episode in self.summary.episodes)

    @property
    def trained_tokens(self) -> int:
        return sum(episode.trained_tokens for episode in self.summary.episodes)

    @property
    def oldest_version(self) -> int | None:
        episodes = (episode for episode in self.summary.episodes if episode.oldest_version >= 0)
        return min((episode.oldest_version for episode in episodes), default=None)


@dataclass(frozen=True)
class Batch:
    """A step's groups, or a part of them that the learner starts on early."""

    step: int
    groups: list[HeldGroup]  # failed ones too
    is_complete: bool = True  # with the parts before it
    working_lag: int | None = None  # at which groups were being admitted
    fewest: int = 2  # episodes that a group needs to train
    recorded: set[int] = field(default_factory=set)  # groups whose lines get their advantages
    # These three are of the whole step, and come with its last part.
    filtered: list[GroupSummary] = field(default_factory=list)
    reused: int = 0  # groups of earlier steps
    selection: dict[str, float] = field(default_factory=dict)  # the task selector's metrics

    def __add__(self, part: "Batch") -> "Batch":
        return replace(part, groups=self.groups + part.groups)

    @property
    def trained(self) -> list[HeldGroup]:
        return [group for group in self.groups if len(group.summary.episodes) >= self.fewest]

    @property
    def episodes(self) -> list[EpisodeSummary]:
        return [episode for group in self.trained for episode in group.summary.episodes]

    @property
    def by_actor(self) -> dict[LiveActor, list[HeldGroup]]:
        return by_actor(self.groups)

    @property
    def max_lag(self) -> int | None:
        versions = [group.oldest_version for group in self.trained]
        return max((self.step - 1 - v for v in versions if v is not None), default=None)


def by_actor(groups: Iterable[HeldGroup]) -> dict[LiveActor, list[HeldGroup]]:
    held: dict[LiveActor, list[HeldGroup]] = {}
    for group in groups:
        held.setdefault(group.actor, []).append(group)
    return held
