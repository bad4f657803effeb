"""A small batch, taken through the controller's and the learner's blocks without a model."""

import functools
from pathlib import Path

import numpy as np
import torch
import yaml

from offbeat.configs.compose import compose
from offbeat.rollout.records import Episode, Group, GroupSummary, Segment
from offbeat.trainer.objective import policy
from offbeat.trainer.objective.credit import with_advantages
from offbeat.trainer.objective.custom import Custom
from offbeat.trainer.objective.shaping import scored_samples
from offbeat.trainer.objective.tokens import alone
from offbeat.trainer.samples import Minibatch, Sample, StepInfo
from offbeat.trainer.token_batch import TokenBatch

WORKED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def numbers(text):
    return [float(word) for word in text.replace(";", " ").split()]


BATCH = {name: torch.tensor(numbers(text)) for name, text in WORKED["batch"].items()}
LENGTHS = [len(part.split()) for part in WORKED["batch"]["old"].split(";")]
REWARDS = numbers(WORKED["batch"]["rewards"])
SAMPLE = torch.arange(6).repeat_interleave(torch.tensor(LENGTHS))
ENTROPY = torch.linspace(0.1, 1.8, 18)[torch.arange(18) * 7 % 18]
UNWEIGHTED = "method.correction.weight=none staleness.max_lag=0"


@functools.cache
def configured(settings):
    """The quickstart's config with these overrides, of which the first is a preset."""
    return compose(["recipe=quickstart", "rollout.max_new_tokens=4", *f"method={settings}".split()])


def episode(logprobs, reward, signals=None, finish_reason="stop"):
    count = len(logprobs)
    arrays = {
        "loss_mask": np.ones(count, np.bool_),
        "logprobs": np.asarray(logprobs, np.float32),
        "versions": np.zeros(count, np.int32),
    }
    segments = [Segment(None, np.array([7], np.int32)), Segment(0, np.arange(count), arrays)]
    return Episode(segments, "", finish_reason, reward, signals or {})


def worked_groups(size=3, baseline=None, with_signals=False):
    """The longest sample of each group was cut by the length limit."""
    parts, seconds = BATCH["behaviour"].split(LENGTHS), BATCH["second_rewards"].tolist()
    episodes = [
        episode(
            part,
            reward + second * with_signals,
            {"first": reward, "second": second} if with_signals else {},
            "length" if len(part) == 4 else "stop",
        )
        for part, reward, second in zip(parts, REWARDS, seconds, strict=True)
    ]
    return [Group(n, "", "", episodes[n : n + size], baseline=baseline) for n in range(0, 6, size)]


def samples_of(config, groups):
    """By group, the samples that the controller would order from the learner."""
    scored = scored_samples(
        [GroupSummary.of(group, []) for group in groups],
        config.method,
        config.rollout.max_new_tokens,
    )
    return [
        [
            Sample(s.info, [q for q in group.episodes[s.episode].sequences() if q.role == s.role])
            for s in members
        ]
        for group, members in zip(groups, scored, strict=True)
    ]


def token_batch(config, groups):
    samples = [sample for members in samples_of(config, groups) for sample in members]
    return TokenBatch([Minibatch(samples)], config.method, config.rollout.max_new_tokens, step=1)


def advantaged(config, groups=None, custom=None, **columns):
    """The tokens with their advantages. They have the worked columns, unless some are filtered."""
    tokens = token_batch(
        config, groups or worked_groups(with_signals="gdpo" in config.method.name)
    ).tokens
    if len(tokens) == 18:
        given = {name: BATCH[name] for name in ("old", "reference", "values")}
        tokens = tokens.adding(entropy=ENTROPY, **given)
    return with_advantages(tokens.adding(**columns), config.method, alone, custom or Custom())[0]


def loss_and_gradient(config, tokens=None, logprobs=BATCH["logprobs"], **context):
    tokens = advantaged(config) if tokens is None else tokens
    logprobs, method = logprobs.clone().requires_grad_(), config.method
    context = policy.LossContext(
        coefs=policy.term_coefs(tokens, method, StepInfo(), alone), **context
    )
    total, metrics = policy.policy_loss(tokens.adding(logprobs=logprobs), method, context)
    loss = total / policy.denominator(tokens, method.aggregate)
    return loss.item(), torch.autograd.grad(loss, logprobs)[0], metrics
