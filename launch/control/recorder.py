"""Write each step and evaluation to the run folder, and show it."""

import asyncio
import contextlib
import itertools

from offbeat.configs.schema import Config
from offbeat.launch.control.batch import Batch, HeldGroup
from offbeat.launch.control.evaluation import Evaluation, mean_scores, read_evaluations
from offbeat.launch.control.learners import learning_rate
from offbeat.launch.control.metrics import Metrics, Stopwatch, mean, step_metrics
from offbeat.launch.display import Display
from offbeat.launch.fleet.life import Lost
from offbeat.launch.fleet.members import LiveActor
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.storage.run_folder import RunFolder, append_lines, read_lines, writing
from offbeat.rollout.episode_log import step_file
from offbeat.rollout.routing import Routing
from offbeat.trainer.update import UpdateStats

SAMPLE_BYTES = 4 << 20
_BYTES_PER_TOKEN, _MORE_IF_SAMPLED = 20, 20  # in an episode's line, roughly


class Recorder:
    def __init__(
        self, config: Config, folder: RunFolder, display: Display, routing: Routing | None = None
    ) -> None:
        """It goes on from the lines that the folder holds."""
        self.evaluations = read_evaluations(folder)
        self.last_step: Metrics = {}
        self.tokens_trained = 0
        self._late_rewards: list[float] = []
        self._config, self._folder, self._display = config, folder, display
        self._bytes_per_token = _BYTES_PER_TOKEN + (routing.bytes_per_token if routing else 0)
        self._has_experts = routing is not None
        self._collected = (b"", 0)
        self._has_warned = False
        for line in read_lines(folder.metrics):
            self._count(line)

    @property
    def last_evaluated(self) -> int | None:
        return self.evaluations[-1].version if self.evaluations else None

    @property
    def scores(self) -> dict[int, float]:
        return mean_scores(self.evaluations)

    @property
    def final_score(self) -> float | None:
        """Without evaluation sets, the mean reward of the last tenth of the steps."""
        if self.last_evaluated is None:
            return mean(self._late_rewards)
        return self.scores.get(self.last_evaluated)

    def evaluated(self, evaluations: list[Evaluation]) -> None:
        self.evaluations += evaluations
        append_lines(self._folder.evals, *(evaluation.line() for evaluation in evaluations))
        for evaluation in evaluations:
            self._display.evaluation(evaluation)

    async def collect(self, batch: Batch) -> bool:
        """Get the episodes before they train, so that all that trains is on record.

        False if an actor was lost.
        """
        sample, fits = _sample(batch.trained, self._bytes_per_token)
        in_full = self._config.run.record == "all"
        is_whole = fits or in_full or not self._has_experts  # else experts would dwarf the budget
        parts = {
            actor: step_file(self._folder.episodes, batch.step, actor.life.name)
            for actor in batch.by_actor
        }
        lines: dict[int, bytes] = {}

        async def collect_from(actor: LiveActor, groups: list[HeldGroup]) -> None:
            to_return = [group.group_id for group in groups if group.group_id in sample]
            rest = [g.group_id for g in groups if in_full and g.trains and g.group_id not in sample]
            with contextlib.suppress(Lost):
                texts = await actor.call(
                    ActorService.record, to_return, is_whole, rest, str(parts[actor])
                )
                lines.update(zip(to_return, texts, strict=True))

        await asyncio.gather(*itertools.starmap(collect_from, batch.by_actor.items()))
        if any(actor.life.cause for actor in parts):
            for part in parts.values():
                part.unlink(missing_ok=True)
            return False
        recorded = len(batch.trained) if in_full else len(sample) * is_whole
        self._collected = b"".join(lines[group_id] for group_id in sorted(lines)), recorded
        return True

    def step(self, batch: Batch, stats: UpdateStats, clock: Stopwatch) -> None:
        """The metrics line comes last, so a step that has one has its episodes too."""
        episodes, recorded = self._collected
        with writing(path := step_file(self._folder.episodes, batch.step)):
            path.write_bytes(episodes)
        line = step_metrics(batch, stats) | {"groups/recorded": recorded}
        line |= {"lr": learning_rate(self._config.train, batch.step), **clock.metrics()}
        append_lines(self._folder.metrics, line)
        self._count(line)
        self._display.step(line)
        for group in batch.groups:
            if group.summary.failures and not self._has_warned:
                self._has_warned = True
                self._display.say(
                    "An episode failed, and is left out. Later failures are only counted and "
                    f"logged. {group.summary.failures[0]}"
                )

    def _count(self, line: Metrics) -> None:
        self.last_step = line
        self.tokens_trained += int(line["tokens/trained"] or 0)
        reward = line["reward/mean"]
        if reward is not None and (line["step"] or 0) > 0.9 * self._config.train.steps:
            self._late_rewards.append(reward)


def _sample(groups: list[HeldGroup], bytes_per_token: int) -> tuple[set[int], bool]:
    """The leading groups that fit the budget, or else the first, and whether they fit."""
    chosen: set[int] = set()
    size = 0
    for group in groups:
        sampled = sum(episode.sampled_tokens for episode in group.summary.episodes)
        size += group.tokens * bytes_per_token + sampled * _MORE_IF_SAMPLED
        if size > SAMPLE_BYTES:
            return chosen or {group.group_id}, bool(chosen)
        chosen.add(group.summary.group_id)
    return chosen, True
