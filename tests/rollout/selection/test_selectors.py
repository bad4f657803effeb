"""One contract for every task selector."""

import asyncio

import msgspec
import pytest

from offbeat.configs.compose import compose
from offbeat.rollout.data.tasks import DataTask
from offbeat.rollout.records import GroupSummary
from offbeat.rollout.selection.choice import selector_for
from tests.support.groups import group

TASKS = 12
METHODS = {
    "InOrder": "method=grpo",
    "PromptPool": "method=spo",
    "PredictedFlat": "method.filter.predicted_flat=0.5",
}


@pytest.mark.parametrize(("kind", "method"), METHODS.items())
def test_a_selector_repeats_its_choices_after_a_resume(kind, method):
    config, sampled = compose(["model.path=m", "data.train=d", method]), []

    async def sample(position):
        sampled.append(position)
        return [0.0, 1.0]

    async def start(state=None):
        task = DataTask("id", "", [{"role": "user", "content": "Hi"}], [], "")
        selector = selector_for(config.train, config.method, TASKS, lambda _: task, state)
        await selector.prepare(sample)
        return selector

    async def run():
        first = await start()
        assert type(first).__name__ == kind
        chosen = [await first.assign(group_id) for group_id in range(8)]
        assert all(0 <= task.position < TASKS for task in chosen)
        for group_id in range(4):
            first.observe(GroupSummary.of(group(group_id, [1, 1]), []))
        assert all(value >= 0 for value in first.metrics().values())

        surveyed, stored = len(sampled), msgspec.json.encode(first.state)
        resumed = await start(msgspec.json.decode(stored, type=type(first.state)))
        assert len(sampled) == surveyed
        again = [await resumed.assign(group_id) for group_id in range(4, 12)]
        assert again == [await first.assign(group_id) for group_id in range(4, 12)]
        assert [task.position for task in again[:4]] == [task.position for task in chosen[4:]]

    asyncio.run(run())
