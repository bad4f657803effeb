"""The results of a round's stages, as the folder stores them."""

import statistics

from msgspec import Struct

from offbeat.improving.api import Feedback


class Paid(Struct, frozen=True):
    """A line of feedback.jsonl: one real evaluation of an action, after the actions in `path`."""

    task: str
    path: tuple[str, ...]
    action: str
    feedback: Feedback


class Candidate(Struct, frozen=True):
    """An action that was proposed for a state."""

    action: str
    prior: float  # its log-probability under the policy
    line: str = ""  # the reply's tokens, as a line of a run's episodes, if it may be learned from


class Move(Struct, frozen=True):
    """One action of an episode that was really evaluated. A turn may have several."""

    turn: int
    state: str
    candidate: Candidate
    feedback: Feedback
    outcome: float | None  # its own score, or that which its path came to


class Playout(Struct, frozen=True):
    """One episode on one task."""

    task: str
    score: float  # the best of its steps'
    tokens: int  # that the policy sampled
    steps: list[Move]

    @property
    def cost(self) -> float:
        return sum(step.feedback.cost for step in self.steps)


class Pair(Struct, frozen=True):
    """A policy and a world model, each named by the round that made it."""

    policy: int = 0  # 0 is the starting model
    world: int | None = None  # None selects without one

    def describe(self) -> str:
        parts = {"policy": self.policy, "world model": self.world}
        learned = (f"the {name} of round {number}" for name, number in parts.items() if number)
        return " with ".join(learned) or "the baseline"


class Figures(Struct, frozen=True):
    """The mean score, cost and sampled tokens of some episodes."""

    score: float
    cost: float
    tokens: float

    @classmethod
    def of(cls, episodes: list[Playout]) -> "Figures":
        rows = ((episode.score, episode.cost, episode.tokens) for episode in episodes)
        return cls(*map(statistics.fmean, zip(*rows, strict=True)))


class Comparison(Struct, frozen=True):
    """How two pairs of a policy and a world model did on the same tasks."""

    before: Figures
    after: Figures
    p_value: float  # of so large a gain, if there were none

    @property
    def gain(self) -> float:
        return self.after.score - self.before.score


class Round(Struct, frozen=True):
    """What one round spent and learned, and whether its challenger replaced the incumbent."""

    number: int
    evaluations: int  # while exploring
    explored: Figures
    challenger: Pair
    guidance: Comparison | None  # on the development tasks: without its world model, and with it
    dev: Comparison  # the incumbent, and the challenger
    objection: str | None  # None if it was promoted
