"""Write each step and evaluation to the run folder, and show it."""

import asyncio

from offbeat.configs.schema import Config
from offbeat.launch.control.batch import Batch, HeldGroup
from offbeat.launch.control.evaluation import Evaluation
from offbeat.launch.control.learners import learning_rate
from offbeat.launch.control.metrics import Metrics, Stopwatch, step_metrics
from offbeat.launch.display import Display
from offbeat.launch.roles.actor import ActorService, Release
from offbeat.launch.rpc import Peer
from offbeat.launch.run_folder import RunFolder, append_line
from offbeat.rollout.episode_log import step_file
from offbeat.trainer.update import UpdateStats

SAMPLE_BYTES = 4 << 20
_BYTES_PER_TOKEN, _MORE_IF_SAMPLED = 20, 20  # in an episode's line, roughly


class Recorder:
    def __init__(self, config: Config, folder: RunFolder, display: Display) -> None:
        self.evaluations: list[Evaluation] = []
        self.last_step: Metrics = {}
        self.tokens_trained = 0
        self._config, self._folder, self._display = config, folder, display
        self._has_warned = False

    def evaluation(self, evaluation: Evaluation) -> None:
        self.evaluations.append(evaluation)
        append_line(self._folder.evals, evaluation.line())
        self._display.evaluation(evaluation)

    async def step(self, batch: Batch, stats: UpdateStats, clock: Stopwatch) -> None:
        """The metrics line comes last, so a step that has one has its episodes too."""
        recorded = await self._write_episodes(batch)
        line = step_metrics(batch, stats) | {"groups/recorded": recorded}
        line |= {"lr": learning_rate(self._config.train, batch.step), **clock.metrics()}
        append_line(self._folder.metrics, line)
        self.last_step = line
        self.tokens_trained += int(line["tokens/trained"] or 0)
        self._display.step(line)
        for group in batch.groups:
            if group.summary.failures and not self._has_warned:
                self._has_warned = True
                self._display.say(
                    "An episode failed, and is left out. Later failures are only counted and "
                    f"logged. {group.summary.failures[0]}"
                )

    async def _write_episodes(self, batch: Batch) -> int:
        """Actors also let go of the batch here. Gives the number of groups written."""
        sample = _sample(batch.trained)
        in_full = self._config.run.record == "all"
        orders: dict[Peer, Release] = {}
        for group in batch.groups:
            part = step_file(self._folder.episodes, batch.step, group.actor.address.name)
            order = orders.setdefault(group.actor, Release([], [], [], str(part)))
            if group.summary.group_id in sample:
                order.to_return.append(group.summary.group_id)
            elif group.trains and in_full:
                order.to_write.append(group.summary.group_id)
            else:
                order.to_drop.append(group.summary.group_id)
        replies = await asyncio.gather(
            *(a.call(ActorService.release, o) for a, o in orders.items())
        )
        lines = {
            group_id: text
            for order, reply in zip(orders.values(), replies, strict=True)
            for group_id, text in zip(order.to_return, reply, strict=True)
        }
        step_file(self._folder.episodes, batch.step).write_bytes(
            b"".join(lines[group_id] for group_id in sorted(lines))
        )
        return len(batch.trained) if in_full else len(sample)


def _sample(groups: list[HeldGroup]) -> set[int]:
    """The leading groups that fit the budget, and at least one."""
    chosen: set[int] = set()
    size = 0
    for group in groups:
        sampled = sum(episode.sampled_tokens for episode in group.summary.episodes)
        size += group.tokens * _BYTES_PER_TOKEN + sampled * _MORE_IF_SAMPLED
        if chosen and size > SAMPLE_BYTES:
            break
        chosen.add(group.summary.group_id)
    return chosen
