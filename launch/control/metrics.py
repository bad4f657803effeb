"""A step's line of metrics.jsonl. docs/run-folder.md explains each name."""

import math
import statistics
from collections import defaultdict

from offbeat.configs.schema import Config
from offbeat.launch.control.batch import Batch
from offbeat.rollout.records import EpisodeSummary, GroupSummary
from offbeat.trainer.objective.shaping import has_loss, kept
from offbeat.trainer.samples import UpdateStats

Metrics = dict[str, float | None]

# Every line has these, even if the learner saw no token.
_FROM_LEARNER = (
    "loss entropy clip/share correction/mean correction/capped correction/gated length/blamed "
    "mismatch/kl mismatch/fresh_kl mismatch/fresh_ratio mismatch/squared mismatch/outliers"
)


def step_metrics(batch: Batch, stats: UpdateStats, config: Config) -> Metrics:
    """A mean over nothing, as in a step whose groups all failed, is None."""
    trained = [group.summary for group in batch.trained]
    episodes, groups = batch.episodes, [group.summary for group in batch.groups] + batch.filtered
    tokens = sum(episode.trained_tokens for episode in episodes)
    version_sum = sum(episode.version_sum for episode in episodes)
    filters = config.method.filter
    used = [group.episodes[index] for group in trained for index in kept(group.episodes, filters)]
    is_sampled = not config.method.is_supervised
    return {
        "step": batch.step,
        **_rewards(trained if is_sampled else []),
        **_outcomes(trained + batch.filtered if is_sampled else [], config.eval.pass_reward),
        **_learning(stats),
        "lag/max": batch.max_lag,
        "lag/mean": batch.step - 1 - version_sum / tokens if tokens and is_sampled else None,
        "lag/working": batch.working_lag,
        "length/mean": mean([episode.sampled_tokens for episode in episodes]),
        "length/max": max((episode.sampled_tokens for episode in episodes), default=None),
        "length/truncated": mean([episode.is_truncated for episode in episodes]),
        **_left_out(batch, config),
        "turns/mean": mean([episode.turns for episode in episodes]),
        "turns/exhausted": mean([episode.finish_reason == "turns" for episode in episodes]),
        "groups/trained": len(trained),
        "groups/failed": len(batch.groups) - len(trained),
        "groups/filtered": len(batch.filtered),
        "groups/skipped": batch.skipped,
        "groups/reused": batch.reused,
        "groups/flat": sum(len(group.episodes) > 1 and group.is_flat for group in trained),
        "episodes/trained": len(episodes),
        "episodes/retried": sum(group.retried_episodes for group in groups),
        "requests/retried": sum(group.retries for group in groups),
        "tokens/trained": tokens,
        "tokens/dropped": tokens - sum(e.trained_tokens for e in used if has_loss(e, filters)),
        "tokens/masked": sum(episode.masked_tokens for episode in episodes),
        "tokens/total": sum(episode.tokens for episode in episodes),
        **saved_tokens(episodes),
    }


def saved_tokens(episodes: list[EpisodeSummary]) -> Metrics:
    """Only with a catalog."""
    saved = [episode.saved_tokens for episode in episodes]
    return {"tokens/saved": sum(saved)} if any(saved) else {}


def _left_out(batch: Batch, config: Config) -> Metrics:
    """Episodes that lose their say, wholly or in part. If their lengths differ, that is a bias."""
    filters, dropped = config.method.filter, []
    for episodes in (group.summary.episodes for group in batch.trained):
        used = {index for index in kept(episodes, filters) if has_loss(episodes[index], filters)}
        dropped += [episode for index, episode in enumerate(episodes) if index not in used]
    kinds = {
        "filtered": [episode for group in batch.filtered for episode in group.episodes],
        "dropped": dropped,
        "masked": [episode for episode in batch.episodes if episode.masked_tokens],
    }
    groups = [group.summary for group in batch.groups] + batch.filtered
    failed = sum(len(group.failures) for group in groups)
    return {
        **{f"episodes/{kind}": len(episodes) for kind, episodes in kinds.items()},
        **{f"length/{kind}": mean([e.sampled_tokens for e in es]) for kind, es in kinds.items()},
        "episodes/failed": failed,
        "length/failed": sum(group.failed_tokens for group in groups) / failed if failed else None,
    }


def _learning(stats: UpdateStats) -> Metrics:
    figures = stats.figures()
    plain, weighted = (figures.pop(f"mismatch/{n}", None) for n in ("ratio", "weighted_ratio"))
    return {
        **dict.fromkeys(_FROM_LEARNER.split()),
        **figures,
        "mismatch/effective": plain / weighted if plain and weighted else None,
        **{f"tokens/{n}": int(figures.get(f"tokens/{n}") or 0) for n in ("computed", "skipped")},
        **stats.expert_load,
        "grad_norm": mean(stats.grad_norms),
        "updates/skipped": sum(not math.isfinite(norm) for norm in stats.grad_norms),
    }


def _rewards(groups: list[GroupSummary]) -> Metrics:
    rewards = [episode.reward for group in groups for episode in group.episodes]
    signals: dict[str, list[float]] = defaultdict(list)
    variances: dict[str, list[float]] = defaultdict(list)
    sets: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        within = defaultdict(list)
        for episode in group.episodes:
            for name, value in episode.signals.items():
                within[name].append(value)
        for name, values in within.items():
            signals[name] += values
            centre = statistics.fmean(values)
            variances[name].append(statistics.fmean((value - centre) ** 2 for value in values))
        if group.set:
            sets[group.set] += [episode.reward for episode in group.episodes]
    return {
        "reward/mean": mean(rewards),
        "reward/std": statistics.pstdev(rewards) if rewards else None,
        **{f"reward/{name}/mean": mean(values) for name, values in signals.items()},
        **{f"reward/{name}/variance": mean(values) for name, values in variances.items()},
        **{f"sets/{name}/episodes": len(values) for name, values in sets.items()},
        **{f"sets/{name}/reward": mean(values) for name, values in sets.items()},
    }


def _outcomes(groups: list[GroupSummary], pass_reward: float) -> Metrics:
    """Before any filter."""
    episodes = [episode for group in groups for episode in group.episodes]
    passed = [episode for episode in episodes if episode.reward >= pass_reward]
    several = [group for group in groups if len(group.episodes) > 1]
    flat = [group.episodes[0].reward for group in several if group.is_flat]
    lengths = (_wrong_to_right(group.episodes, pass_reward) for group in several)
    return {
        "sampled/reward": mean([episode.reward for episode in episodes]),
        "sampled/passed": len(passed) / len(episodes) if episodes else None,
        "sampled/all_right": sum(r >= pass_reward for r in flat) / len(several)
        if several
        else None,
        "sampled/all_wrong": sum(r < pass_reward for r in flat) / len(several) if several else None,
        "sampled/distinct": mean([group.distinct / len(group.episodes) for group in several]),
        "length/wrong_to_right": mean([ratio for ratio in lengths if ratio]),
        "turns/passed": mean([episode.turns for episode in passed]),
    }


def _wrong_to_right(episodes: list[EpisodeSummary], pass_reward: float) -> float | None:
    wrong = mean([e.sampled_tokens for e in episodes if e.reward < pass_reward])
    right = mean([e.sampled_tokens for e in episodes if e.reward >= pass_reward])
    return wrong / right if wrong and right else None


def mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
