"""Prompts with a baseline each, which the starting model's samples give before the first step."""

import asyncio
import bisect
import itertools
import math
import random
import statistics
from collections.abc import Awaitable, Callable

from msgspec import Struct

from offbeat.configs.errors import RunError
from offbeat.configs.schema import Config

_AT_ONCE = 4096
_PRIOR_WEIGHT = 8  # in samples
_FLOOR = 0.05  # so that no prompt is never drawn


class Prompt(Struct, array_like=True):
    position: int  # in the order of tasks
    baseline: float
    weight: float  # of the evidence for a tracked baseline, in samples


class PoolState(Struct):
    prompts: list[Prompt] = []
    assigned: dict[int, int] = {}  # for each group that has yet to train, its prompt


class PromptPool:
    def __init__(self, config: Config, state: PoolState | None = None) -> None:
        self.state = state or PoolState()
        self._config, self._advantage = config, config.method.advantage
        self._cumulative: list[float] = []

    async def survey(self, tasks: int, sample: Callable[[int], Awaitable[list[float]]]) -> None:
        """As many prompts as the run will train on. `sample` gives a position's rewards."""
        train, prompts = self._config.train, self.state.prompts
        wanted, seen = train.steps * train.prompts_per_step, 0
        most = min(tasks, wanted * self._config.method.filter.max_batches)
        while len(prompts) < wanted and seen < most:
            positions = range(seen, seen := min(most, seen + min(wanted - len(prompts), _AT_ONCE)))
            rewards = await asyncio.gather(*map(sample, positions))
            prompts += filter(None, map(self._prompt, positions, rewards))
        if not prompts:
            raise RunError(
                f"The starting model earned no reward above 0 on any of {seen} prompts, so "
                f"method.advantage.baseline={self._advantage.baseline} has none to train on."
            )

    def assign(self, group_id: int) -> Prompt:
        prompts, assigned = self.state.prompts, self.state.assigned
        if group_id not in assigned:
            is_drawn = self._config.method.filter.uncertainty
            assigned[group_id] = self._draw(group_id) if is_drawn else group_id % len(prompts)
        return prompts[assigned[group_id]]

    def learn(self, group_id: int, rewards: list[float]) -> None:
        """A group has ended. A tracked baseline is a Beta mean whose old evidence fades."""
        prompt = self.state.prompts[self.state.assigned.pop(group_id)]
        for reward in _checked(rewards) if self._advantage.baseline == "tracker" else ():
            faded = self._advantage.forgetting * prompt.weight
            prompt.baseline, prompt.weight = (
                (faded * prompt.baseline + reward) / (faded + 1),
                faded + 1,
            )
            self._cumulative = []

    def _prompt(self, position: int, rewards: list[float]) -> Prompt | None:
        if self._advantage.baseline == "tracker":
            rate = (sum(_checked(rewards)) + 0.5) / (len(rewards) + 1)
            return Prompt(position, rate, _PRIOR_WEIGHT)
        if (best := max(rewards, default=0)) <= 0:
            return None
        softness = self._advantage.softness
        mean = statistics.fmean(math.exp((reward - best) / softness) for reward in rewards)
        return Prompt(position, best + softness * math.log(mean), 0)

    def _draw(self, group_id: int) -> int:
        if not self._cumulative:
            rates = (prompt.baseline for prompt in self.state.prompts)
            spreads = (math.sqrt(max(0, rate * (1 - rate))) + _FLOOR for rate in rates)
            self._cumulative = [*itertools.accumulate(spreads)]
        point = random.Random(f"{self._config.train.seed}/{group_id}").random()
        return bisect.bisect_left(self._cumulative, point * self._cumulative[-1])


def _checked(rewards: list[float]) -> list[float]:
    for reward in rewards:
        if not 0 <= reward <= 1:
            raise RunError(
                "method.advantage.baseline=tracker follows a success rate, so it needs rewards "
                f"from 0 to 1, and got {reward:g}."
            )
    return rewards
