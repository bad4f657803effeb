"""One step of a method, in the learner's three verbs."""

import functools
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from offbeat.configs.schema import MethodConfig
from offbeat.rollout.records import Group, Sequence

if TYPE_CHECKING:
    from offbeat.trainer.learner import Learner


class UpdateStats(Struct, frozen=True):
    sums: dict[str, float]  # over one replica's tokens, and whole on its last stage only
    grad_norms: list[float]  # one for each optimizer update
    expert_load: dict[str, float] = {}  # of the whole step, on every rank


def with_advantages(group: Group, advantages: list[float]) -> list[Sequence]:
    """Every token of an episode gets the episode's advantage."""
    sequences = []
    for episode, advantage in zip(group.episodes, advantages, strict=True):
        for sequence in episode.sequences():
            sequence.arrays["advantages"] = np.full(len(sequence.tokens), advantage, np.float32)
            sequences.append(sequence)
    return sequences


def update(
    learner: "Learner",
    minibatches: list[list[Sequence]],
    method: MethodConfig,
    temperature: float,
    lr: float,
) -> UpdateStats:
    from offbeat.trainer.objective.policy import policy_loss

    # The first minibatch trains the batch's starting weights, so its log-probs are the old ones.
    later = [sequence for minibatch in minibatches[1:] for sequence in minibatch]
    for sequence, old in zip(later, learner.forward(later, temperature), strict=True):
        sequence.arrays["old_logprobs"] = old
    sums: Counter[str] = Counter()
    norms = []
    loss = functools.partial(policy_loss, method=method)
    for minibatch in minibatches:
        sums.update(learner.forward_backward(minibatch, loss, temperature, is_last=True))
        norms.append(learner.optim_step(lr))
    return UpdateStats(dict(sums), norms, learner.expert_load())
