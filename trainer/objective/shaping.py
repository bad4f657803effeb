"""The controller's part of a method: filter groups, shape rewards, and list the samples."""

import math
import statistics
from dataclasses import dataclass

from offbeat.configs.errors import RunError
from offbeat.configs.sections.method import FilterConfig, MethodConfig, ShapingConfig
from offbeat.rollout.records import EpisodeSummary, GroupSummary
from offbeat.trainer.samples import SampleInfo


@dataclass(frozen=True)
class ScoredSample:
    """A sample as the controller knows it: one role's part in the group's `episode`-th episode."""

    episode: int
    role: str
    tokens: int  # with loss
    info: SampleInfo


def is_filtered(group: GroupSummary, config: FilterConfig) -> bool:
    """Whether to replace a group, by its unshaped rewards. A failed group keeps its batch slot."""
    rewards = [episode.reward for episode in group.episodes]
    if config.zero_variance and len(rewards) > 1 and group.is_flat:
        return True
    if config.mean_band and rewards:
        return not config.mean_band[0] <= statistics.fmean(rewards) <= config.mean_band[1]
    return False


def kept(episodes: list[EpisodeSummary], config: FilterConfig) -> list[int]:
    """The indices of the episodes that statistics and loss use. In a tie, the earlier stays."""

    def badness(index: int) -> float:
        length = episodes[index].sampled_tokens
        return length if config.keep_by == "length" else -episodes[index].reward / max(length, 1)

    places = range(len(episodes))
    return sorted(sorted(places, key=badness)[: config.keep_top]) if config.keep_top else [*places]


def has_loss(episode: EpisodeSummary, config: FilterConfig) -> bool:
    return not (config.mask_truncated and episode.is_truncated)


def shaped(reward: float, episode: EpisodeSummary, config: ShapingConfig, limit: int) -> float:
    return reward * _factor(episode, config) - _overlong(episode, config, limit)


def _factor(episode: EpisodeSummary, config: ShapingConfig) -> float:
    return config.weight * (config.truncated_scale if episode.is_truncated else 1)


def _overlong(episode: EpisodeSummary, config: ShapingConfig, limit: int) -> float:
    buffer = config.overlong.buffer or limit / 5
    excess = (episode.sampled_tokens - (limit - buffer)) / buffer
    return config.overlong.factor * min(max(excess, 0), 1)


def scored_samples(
    groups: list[GroupSummary], method: MethodConfig, limit: int
) -> list[list[ScoredSample]]:
    """Each group's samples. Each role is compared with itself in the group's other episodes."""
    episodes = [episode for group in groups for episode in group.episodes]
    per_reward, number = method.advantage.per_reward, 0
    names = _signal_names(episodes, method.advantage.weights) if per_reward else []
    result: list[list[ScoredSample]] = []
    for group in groups:
        result.append([])
        firsts: dict[str, int] = {}
        for index in kept(group.episodes, method.filter):
            episode = group.episodes[index]
            trains, counts = has_loss(episode, method.filter), episode.tokens_by_role
            for role, raw in episode.role_rewards.items():
                reward = shaped(raw, episode, method.reward, limit)
                info = SampleInfo(
                    number,
                    firsts.setdefault(role, number),
                    reward,
                    raw,
                    _signals(episode, role, names, method.reward, limit) if per_reward else [],
                    group.baseline or 0.0,
                    episode.is_truncated,
                    trains,
                )
                result[-1].append(ScoredSample(index, role, counts[role] * trains, info))
                number += 1
    return result


def _signal_names(episodes: list[EpisodeSummary], weights: dict[str, float]) -> list[str]:
    """The names of the rewards to normalise one by one. A reward's other names may be metrics."""
    names = sorted({name for e in episodes for name in e.signals if name not in e.roles})
    for name in weights.keys() - names if episodes else ():
        raise RunError(f"method.advantage.weights names {name}, which no episode of a step has.")
    for episode in () if weights else episodes:
        parts = [value for name, value in episode.signals.items() if name not in episode.roles]
        if parts and not math.isclose(sum(parts), episode.reward, abs_tol=1e-6):
            raise RunError(
                f"The named rewards {', '.join(names)} don't add up to the reward, so "
                "method.advantage.per_reward can't tell which of them to train on. Name those, "
                f"as in method.advantage.weights={{{names[0]}:1}}."
            )
    return [*weights] or names


def _signals(
    episode: EpisodeSummary, role: str, names: list[str], config: ShapingConfig, limit: int
) -> list[float]:
    """A sample's named rewards, then its reward if that has no parts, then its length penalty."""
    parts = [*(episode.signals.get(name, 0.0) for name in names), 0.0]
    if role in episode.signals or episode.signals.keys() <= {*episode.roles}:
        parts = [*(0.0 for _ in names), episode.role_rewards[role]]
    factor = _factor(episode, config)
    return [*(part * factor for part in parts), -_overlong(episode, config, limit)]


def is_flat(samples: list[ScoredSample]) -> bool:
    pairs = {(sample.info.group, sample.info.reward) for sample in samples}
    return len(pairs) == len(dict(pairs))


def denominator(samples: list[ScoredSample], aggregate: str) -> int:
    """What these samples add to an update's denominator, as the learner would have counted it."""
    if aggregate == "token_mean":
        return sum(sample.tokens for sample in samples)
    having = [sample.info for sample in samples if sample.tokens]
    return len({info.group if aggregate == "group_mean" else info.number for info in having})
