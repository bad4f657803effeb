"""Choose the task selector that a method calls for."""

from collections.abc import Callable

from offbeat.configs.sections.method import SURVEYED_BASELINES, MethodConfig
from offbeat.configs.sections.train import TrainConfig
from offbeat.rollout.data.tasks import DataTask
from offbeat.rollout.selection.predicted_flat import ChoiceState, PredictedFlat
from offbeat.rollout.selection.prompt_pool import PoolState, PromptPool
from offbeat.rollout.selection.selector import InOrder, TaskSelector


def selector_for(
    train: TrainConfig,
    method: MethodConfig,
    tasks: int,
    task_at: Callable[[int], DataTask],
    state: PoolState | ChoiceState | None = None,
) -> TaskSelector:
    """A new selector, or with the `state` of a checkpoint, one that goes on from there."""
    if method.advantage.baseline in SURVEYED_BASELINES:
        return PromptPool(train, method, tasks, state if isinstance(state, PoolState) else None)
    if limit := method.filter.predicted_flat:
        return PredictedFlat(
            train, limit, task_at, state if isinstance(state, ChoiceState) else None
        )
    return InOrder()
