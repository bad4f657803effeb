"""Plays episodes. Each turn proposes actions, ranks them, and really evaluates the best."""

import asyncio
import itertools
from collections.abc import Awaitable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from msgspec.structs import replace

from offbeat.improving.domain import SplitTask
from offbeat.improving.oracle import Oracle
from offbeat.improving.proposals import Propose
from offbeat.improving.records import Candidate, Move, Playout
from offbeat.rollout.selection.world_model.transition import Transition

if TYPE_CHECKING:
    from offbeat.rollout.selection.world_model.model import WorldModel

_LEAST_SPREAD = 0.1  # of the outcomes' own, so that a model which sees no difference has no say

T = TypeVar("T")
Choice = tuple[str, str, str]  # a task, a state and an action


@dataclass(frozen=True)
class Guide:
    """Steers the choice of actions by a world model's predictions of their outcomes."""

    world: "WorldModel"
    weight: float
    optimism: float

    def rank(self, state: str, candidates: list[Candidate], tried: list[Transition]) -> np.ndarray:
        """Return the bonus that is added to each candidate's prior."""
        mean, spread = self.world.predict([(state, c.action) for c in candidates], tried)
        values = mean + self.optimism * spread
        unit = max(values.std(), _LEAST_SPREAD * self.world.scale)
        return self.weight * (values - values.mean()) / unit


def select(
    state: str, candidates: list[Candidate], tried: list[Transition], guide: Guide | None
) -> list[Candidate]:
    """Sort the candidates by their prior plus the guide's bonus, best first."""
    scores = np.array([candidate.prior for candidate in candidates])
    if guide and len(candidates) > 1:
        scores += guide.rank(state, candidates, tried)
    return [candidates[place] for place in np.argsort(-scores, kind="stable")]


def transitions(steps: Iterable[Move]) -> list[Transition]:
    return [
        Transition(s.state, s.candidate.action, s.feedback.observation, s.outcome) for s in steps
    ]


def dead_ends(episodes: Iterable[Playout]) -> set[Choice]:
    """The choices that led to no other state, so that taking them again teaches nothing."""
    return {
        (episode.task, step.state, step.candidate.action)
        for episode in episodes
        for step in episode.steps
        if step.feedback.done or step.feedback.state is None
    }


@dataclass(frozen=True)
class Player:
    """Plays episodes with one source of proposals and, optionally, a world model as guide."""

    propose: Propose
    oracle: Oracle
    guide: Guide | None
    turns: int
    width: int  # candidates that are evaluated at each turn
    worst: float
    spent: set[Choice] | None = None  # if given, exploring adds to it and repeats none of it

    async def play(self, task: SplitTask, seed: str) -> Playout:
        """Play one episode. Each turn goes on from its best action: by score, then prediction."""
        state, path, tokens = await self.oracle.start(task), tuple[str, ...](), 0
        steps, taken = list[Move](), list[int]()
        for turn in range(self.turns):
            proposal = await self.propose(task, state, f"{seed}/{task.id}/{turn}")
            tokens += proposal.tokens
            done_before = {step.candidate.action for step in steps if step.state == state}
            new_here = (c for c in proposal.candidates if c.action not in done_before)
            fresh = [c for c in new_here if (task.id, state, c.action) not in (self.spent or ())]
            if not fresh:
                continue
            chosen = select(state, fresh, transitions(steps), self.guide)[: self.width]
            results = await together(self.oracle.evaluate(task, path, c.action) for c in chosen)
            new = [Move(turn, state, c, f, f.score) for c, f in zip(chosen, results, strict=True)]
            best = max(new, key=self._promise)
            taken.append(len(steps) + new.index(best))
            steps += new
            if best.feedback.done:
                break
            if best.feedback.state is not None:
                state, path = best.feedback.state, (*path, best.candidate.action)
        later = self.worst  # the turns ran out
        for place in reversed(taken):
            later = later if (own := steps[place].outcome) is None else own
            steps[place] = replace(steps[place], outcome=later)
        score = max([self.worst, *(step.outcome for step in steps if step.outcome is not None)])
        return Playout(task.id, score, tokens, steps)

    async def play_all(self, tasks: Iterable[SplitTask], seed: str) -> list[Playout]:
        return await together(self.play(task, seed) for task in tasks)

    async def explore(self, tasks: list[SplitTask], budget: int, seed: str) -> list[Playout]:
        """Play episodes in waves, each of as many as the remaining budget is sure to pay for.

        Feedback that is known already counts too, so a resumed stage plays the same episodes.
        """
        order, episodes, most = itertools.cycle(tasks), list[Playout](), self.turns * self.width
        for wave in itertools.count():
            if not (count := min(len(tasks), budget // most)):
                break
            new = await self.play_all(itertools.islice(order, count), f"{seed}/{wave}")
            episodes += new
            budget -= sum(max(1, len(episode.steps)) for episode in new)
            if self.spent is not None:
                self.spent.update(dead_ends(new))
        return episodes

    def _promise(self, step: Move) -> tuple[float, bool]:
        """Rank a step. No score counts as the worst, but beats a failure that ends the episode."""
        return self.worst if step.outcome is None else step.outcome, not step.feedback.done


async def together(work: Iterator[Awaitable[T]]) -> list[T]:
    """Await all the work at once. The first error cancels the rest."""
    running = [*map(asyncio.ensure_future, work)]
    try:
        return await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
