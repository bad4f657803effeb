"""Score the evaluation sets on one version of the weights."""

import asyncio
import math
import statistics
from collections import defaultdict
from typing import Any

from msgspec import Struct

from offbeat.configs.errors import DataError, RunError
from offbeat.configs.schema import Config
from offbeat.launch.control.actors import Actors
from offbeat.launch.control.metrics import mean
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.rollout.actor import GroupJob
from offbeat.rollout.data.tasks import DataTask
from offbeat.rollout.engines.client import Sampling
from offbeat.rollout.records import GroupSummary
from offbeat.runtime.files import read_lines

_EXAMPLES = 3


class Example(Struct, frozen=True):
    prompt: str
    completion: str
    reward: float


class Evaluation(Struct, frozen=True):
    version: int
    set: str
    score: float | None  # None if every episode failed
    details: dict[str, Any]
    examples: list[Example]

    def line(self) -> dict[str, Any]:
        return {"version": self.version, "set": self.set, "score": self.score, **self.details}


def read_evaluations(folder: RunFolder) -> list[Evaluation]:
    try:
        return [
            Evaluation(line.pop("version"), line.pop("set"), line.pop("score"), line, [])
            for line in read_lines(folder.evals)
        ]
    except KeyError as key:
        raise DataError(f"{folder.evals} has a line without {key}.") from None


def mean_scores(evaluations: list[Evaluation]) -> dict[int, float]:
    """By version, the mean over the sets. A version with a set that wholly failed has none."""
    by_version = defaultdict(list)
    for result in evaluations:
        by_version[result.version].append(math.nan if result.score is None else result.score)
    means = {version: statistics.fmean(scores) for version, scores in by_version.items()}
    return {version: score for version, score in means.items() if not math.isnan(score)}


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def by_prompt(
    groups: list[GroupSummary], samples: int, pass_reward: float
) -> dict[str, list[float]]:
    """For each measure, its value at each prompt. There is none if every episode failed.

    A failed episode never passes. It scores 0, or the set's lowest reward if that is below 0.
    """
    rewards = [[episode.reward for episode in group.episodes] for group in groups]
    worst = min([0.0, *(min(r) for r in rewards if r)])
    rewards = rewards if any(rewards) else []
    values = {"score": [statistics.fmean(r + [worst] * (samples - len(r))) for r in rewards]}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        values[f"pass@{k}"] = [
            pass_at(k, samples, sum(x >= pass_reward for x in r)) for r in rewards
        ]
    return values


def summarise(groups: list[GroupSummary], samples: int, pass_reward: float) -> dict[str, Any]:
    """A set's figures, in which each prompt counts once."""
    details = {name: mean(each) for name, each in by_prompt(groups, samples, pass_reward).items()}
    episodes = [episode for group in groups for episode in group.episodes]
    return details | {
        "prompts": len(groups),
        "episodes": len(episodes),
        "episodes/failed": sum(len(group.failures) for group in groups),
        "turns/mean": mean([episode.turns for episode in episodes]),
        "length/mean": mean([episode.sampled_tokens for episode in episodes]),
        "length/truncated": mean([episode.finish_reason == "length" for episode in episodes]),
    }


def last_scheduled(config: Config, version: int) -> int:
    """The latest version, up to this one, that is to be evaluated."""
    every = config.eval.every
    if version == config.train.steps:
        return version
    return version - version % every if every else 0


def is_due(config: Config, version: int, last_evaluated: int | None) -> bool:
    """One that a failure or a stop broke off falls to the next version."""
    if last_evaluated is None:
        last_evaluated = -1 if config.eval.at_start else 0
    return last_evaluated < last_scheduled(config, version)


def eval_job(config: Config, set_name: str, index: int, task: DataTask) -> GroupJob:
    samples, temperature = config.eval.samples_per_prompt, config.eval.temperature
    if temperature is None:
        temperature = config.rollout.temperature if samples > 1 else 0.0
    max_new_tokens = config.eval.max_new_tokens or config.rollout.max_new_tokens
    sampling = Sampling(max_new_tokens, temperature, config.eval.top_p)
    return GroupJob(index, task, samples, sampling, f"eval/{set_name}/{index}")


class Evaluator:
    def __init__(self, config: Config, sets: dict[str, list[DataTask]], actors: Actors) -> None:
        self._config, self._sets, self._actors = config, sets, actors

    def is_due(self, version: int, last_evaluated: int | None) -> bool:
        return bool(self._sets) and is_due(self._config, version, last_evaluated)

    async def run(self, version: int) -> list[Evaluation]:
        """The caller holds back the next sync until this returns."""
        return await asyncio.gather(*(self._run_set(version, name) for name in self._sets))

    async def _run_set(self, version: int, name: str) -> Evaluation:
        config, tasks = self._config.eval, self._sets[name]
        jobs = (eval_job(self._config, name, index, task) for index, task in enumerate(tasks))
        held = await asyncio.gather(*(self._actors.run_group(job) for job in jobs))
        groups = [group.summary for group in held]
        for episode in (episode for group in groups for episode in group.episodes):
            if not episode.oldest_version == episode.newest_version == version:
                raise RunError(f"An engine changed weights while version {version} was evaluated.")
        examples = [
            Example(task.prompt, group.first_text, group.episodes[0].reward)
            for task, group in zip(tasks[:_EXAMPLES], groups, strict=False)
            if group.episodes
        ]
        details = summarise(groups, config.samples_per_prompt, config.pass_reward)
        return Evaluation(version, name, details.pop("score"), details, examples)
