"""Trains the policy on a round's real results, through an ordinary run of `offbeat train`."""

import itertools
import math
import random
import shutil
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from offbeat.configs.schema import Config
from offbeat.configs.sections.data import DataConfig
from offbeat.configs.sections.engine import EngineConfig
from offbeat.configs.sections.improve import ImproveConfig
from offbeat.configs.sections.method import MethodConfig
from offbeat.export import export
from offbeat.improving.records import Move, Playout
from offbeat.launch import controller
from offbeat.launch.monitor.display import Display
from offbeat.launch.storage.config_file import saved_config
from offbeat.launch.storage.recording import write_recording
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.rollout.episode_log import EpisodeLine
from offbeat.runtime.stop import Stop

_MOST_STEPS = 1024  # of RL, since each adds one to the lag. Batches grow instead


def lessons(
    method: MethodConfig, min_reward: float, rounds: list[list[Playout]]
) -> list[list[Move]]:
    """The groups to train on: for SFT all rounds' successes, for RL the last round's samples."""
    if method.is_supervised:
        steps = (step for episodes in rounds for episode in episodes for step in episode.steps)
        return [[step] for step in steps if step.outcome is not None and step.outcome >= min_reward]
    turns = (itertools.groupby(episode.steps, lambda step: step.turn) for episode in rounds[-1])
    groups = ([s for s in steps if s.outcome is not None] for turn in turns for _, steps in turn)
    fewest = min(2, method.fewest_samples)  # different outcomes
    return [group for group in groups if len({step.outcome for step in group}) >= fewest]


def why_no_lessons(method: MethodConfig, min_reward: float, episodes: list[Playout]) -> str:
    if not any(episode.steps for episode in episodes):
        cause = "the adapter found an action in no reply. See rollout.max_new_tokens"
    elif method.is_supervised:
        best = max(episode.score for episode in episodes)
        cause = f"the best score was {best:g}, and data.min_reward is {min_reward:g}"
    else:
        cause = "no state's actions differed in outcome. Raise improve.select"
    return f"the policy has nothing to learn: {cause}."


def learn(config: Config, groups: list[list[Move]], start: str, target: Path, stop: Stop) -> None:
    """Train the model at `start` into `target`. The run's folder lies beside that, and resumes."""
    recording, run = (RunFolder(target.with_name(name)) for name in ("lessons", "training"))
    size, epochs = config.train.prompts_per_step, config.improve.epochs
    if config.method.is_supervised:
        batches, steps = [groups], math.ceil(epochs * len(groups) / size)
    else:
        rng = random.Random(config.train.seed)
        order = [group for _ in range(epochs) for group in rng.sample(groups, len(groups))]
        steps = min(_MOST_STEPS, max(1, len(order) // size))
        batches = [order[step::steps] for step in range(steps)]
    ids = itertools.count()
    lines = [[_lines(group, next(ids)) for group in batch] for batch in batches]
    write_recording(recording, lines, config.rollout.temperature)
    own = learner_config(config, start, str(recording.path), str(run.path), steps)
    if run.config.exists() and saved_config(run).run.dir != own.run.dir:
        shutil.rmtree(run.path)  # the folder has moved, and this run names paths in the old one
    controller.run(own, Display(sys.stderr), stop)
    if config.lora.rank:
        export(run.path, None, target, merged=True)
    else:
        run.model.rename(target)
    shutil.rmtree(run.checkpoints, ignore_errors=True)


def learner_config(
    config: Config, model: str | None, recording: str, run_dir: str, steps: int
) -> Config:
    """The config of the training run that learns from a recording of lessons."""
    data = DataConfig(min_reward=config.data.min_reward)
    source = {"train" if config.method.is_supervised else "replay": recording}
    return replace(
        config,
        model=replace(config.model, path=model),
        data=replace(data, **source),
        train=replace(config.train, steps=steps, replay_routing=False),
        engine=EngineConfig(),
        run=replace(config.run, dir=run_dir),
        improve=ImproveConfig(),
    )


def _lines(group: list[Move], group_id: int) -> bytes:
    lines = [msgspec.json.decode(step.candidate.line, type=EpisodeLine) for step in group]
    return msgspec.json.Encoder().encode_lines(
        replace(line, group_id=group_id, reward=step.outcome)
        for line, step in zip(lines, group, strict=True)
    )
