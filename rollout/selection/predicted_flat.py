"""A task selector that skips tasks whose groups are likely to be flat.

A flat group's rewards are all equal, so it gives no gradient. A small model predicts that from a
task's text. It is fitted anew from time to time, on the recent groups.
"""

import asyncio
import random
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from offbeat.configs.sections.train import TrainConfig
from offbeat.rollout.data.tasks import DataTask
from offbeat.rollout.records import GroupSummary
from offbeat.rollout.selection.selector import Assignment, TaskSelector
from offbeat.rollout.selection.world_model.transition import Transition

if TYPE_CHECKING:
    from offbeat.rollout.selection.world_model.model import WorldModel

_FEWEST_RESULTS = 16  # before any task is skipped
_RECENT_STEPS, _FEWEST_RECENT, _MOST_RECENT = 32, 128, 1024  # older groups were another policy's
_TRIED_ANYWAY = 0.1  # so that a task which has come within reach is noticed
_MOST_LOOKS = 16  # for one group
_AT_ONCE = 128  # predictions


class GroupOutcome(Struct, frozen=True, array_like=True):
    """How one recent group did."""

    position: int  # in the order of tasks
    reward: float
    is_flat: bool


class ChoiceState(Struct):
    """What a checkpoint keeps of the selector. The model is fitted again from `recent`."""

    cursor: int = 0  # the first position that has not been looked at
    assigned: dict[int, int] = {}  # for each group that has yet to train, its position
    recent: list[GroupOutcome] = []
    skipped: int = 0  # since the last step


class PredictedFlat(TaskSelector):
    """Goes through the tasks in order, and skips those whose chance to be flat is over `limit`."""

    def __init__(
        self,
        train: TrainConfig,
        limit: float,
        task_at: Callable[[int], DataTask],
        state: ChoiceState | None = None,
    ) -> None:
        self.state: ChoiceState = state or ChoiceState()
        self._task_at, self._seed = task_at, train.seed
        self._limit = limit
        recent = _RECENT_STEPS * train.prompts_per_step
        self._most_recent = min(max(recent, _FEWEST_RECENT), _MOST_RECENT)
        self._unfitted = len(self.state.recent)
        self._world: WorldModel | None = None
        self._chances: dict[int, float] = {}  # of a flat group, by position
        self._lock = asyncio.Lock()

    async def assign(self, group_id: int) -> Assignment:
        """The next task that is worth sampling. If none is near, the least flat one is taken."""
        state = self.state
        async with self._lock:
            if group_id not in state.assigned:
                await self._look_ahead()
                near = range(state.cursor, state.cursor + _MOST_LOOKS)
                found = next(filter(self._is_wanted, near), None)
                last = near[-1] if found is None else found
                chosen = min(near, key=self._chances.__getitem__) if found is None else found
                state.skipped += last - state.cursor
                state.assigned[group_id], state.cursor = chosen, last + 1
        return Assignment(state.assigned[group_id])

    def observe(self, group: GroupSummary) -> None:
        position, recent = self.state.assigned.pop(group.group_id), self.state.recent
        if len(group.episodes) > 1:
            reward = statistics.fmean(episode.reward for episode in group.episodes)
            recent.append(GroupOutcome(position, reward, group.is_flat))
            del recent[: -self._most_recent]
            self._unfitted += 1

    def metrics(self) -> dict[str, float]:
        skipped, self.state.skipped = self.state.skipped, 0
        return {"groups/skipped": skipped}

    def _is_wanted(self, position: int) -> bool:
        luck = random.Random(f"{self._seed}/skip/{position}").random()
        return self._chances.get(position, 0.0) < self._limit or luck < _TRIED_ANYWAY

    async def _look_ahead(self) -> None:
        """Refit and predict if that is due, on a thread so that the controller stays responsive."""
        recent, cursor = self.state.recent, self.state.cursor
        if self._unfitted >= max(_FEWEST_RESULTS, len(recent) // 4):
            self._unfitted, self._chances = 0, {}
            results = sorted(recent, key=lambda result: result.position)
            seen = [
                Transition(self._text(r.position), "", f"reward: {r.reward:.2g}", float(r.is_flat))
                for r in results
            ]
            self._world = await asyncio.to_thread(_fit, seen, self._seed)
        if self._world and cursor + _MOST_LOOKS - 1 not in self._chances:
            ahead = range(cursor, cursor + _AT_ONCE)
            pairs = [(self._text(position), "") for position in ahead]
            prediction = await asyncio.to_thread(self._world.predict, pairs)
            self._chances = dict(zip(ahead, prediction.mean.tolist(), strict=True))

    def _text(self, position: int) -> str:
        task = self._task_at(position)
        return f"set: {task.set}\n" * bool(task.set) + (task.prompt or task.packed_row)


def _fit(seen: list[Transition], seed: int) -> "WorldModel":
    import torch

    from offbeat.rollout.selection.world_model.model import WorldModel

    torch.set_num_threads(1)  # the other cores are the roles'
    return WorldModel.fit(seen, seed)
