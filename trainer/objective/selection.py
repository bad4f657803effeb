"""Select the tokens that train, by ranking all of an update's tokens across the replicas."""

from collections.abc import Callable

import torch
from torch import Tensor

from offbeat.configs.sections.method import ClipCovConfig, SelectConfig
from offbeat.trainer.objective.correction import drift
from offbeat.trainer.objective.tokens import Gather, Tokens

_POSITIONS = 1 << 24
# Samples with one prefix tie in entropy, and their rounding depends on the layout.
_TIE = 1e-5


def selected(
    t: Tokens, clipped: Tensor, config: SelectConfig, gather: Gather, seed: int
) -> tuple[Tensor, Tensor]:
    """Masks of the tokens that keep their loss, and of those that get kl_cov's penalty."""

    def across(choose: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """Apply `choose` to all replicas' tokens in one order, and give this replica's part."""
        keys = (t.samples.numbers[t.sample] * _POSITIONS + t.position).double()
        table = gather(torch.stack([keys, *(column.detach().double() for column in columns)], 1))
        if not len(table):
            return keys.bool()
        all_keys, *values = table[table[:, 0].argsort()].T.contiguous()
        return choose(*values)[torch.searchsorted(all_keys, keys)]

    keeps, restrained = torch.ones_like(clipped), torch.zeros_like(clipped)
    if share := config.top_entropy:
        keeps &= across(lambda entropy: top_entropy(entropy, share), t.entropy)
    if limit := config.second_moment:
        keeps &= across(lambda z: second_moment(z, limit), drift(t))
    if config.clip_cov.share:
        keeps &= ~across(
            lambda a, lp, held: clip_cov(covariance(a, lp), held > 0, config.clip_cov, seed),
            t.advantages,
            t.logprobs,
            clipped,
        )
    if config.kl_cov.share:
        restrained = across(
            lambda a, lp: kl_cov(covariance(a, lp), config.kl_cov.share), t.advantages, t.logprobs
        )
    return keeps, restrained


def top_entropy(entropy: Tensor, share: float) -> Tensor:
    """Mask the `share` with the most entropy. torch.quantile refuses over 16 million values."""
    ordered, place = entropy.sort().values, (1 - share) * (len(entropy) - 1)
    below = int(place)
    quantile = ordered[below].lerp(ordered[min(below + 1, len(entropy) - 1)], place - below)
    return entropy >= quantile * (1 - _TIE)


def second_moment(z: Tensor, limit: float) -> Tensor:
    squares, order = z.square().sort(descending=True, stable=True)
    means = squares.flip(0).cumsum(0).flip(0) / torch.arange(len(z), 0, -1)
    return ~_flags(order[: min(int((means >= limit).sum()), len(z) - 1)], len(z))


def covariance(advantages: Tensor, logprobs: Tensor) -> Tensor:
    return (advantages - advantages.mean()) * (logprobs - logprobs.mean())


def clip_cov(cov: Tensor, clipped: Tensor, config: ClipCovConfig, seed: int) -> Tensor:
    """Draw the tokens to drop. Each has its own lot, so rounding at a bound moves no other."""
    lots = torch.rand(len(cov), generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    (open_to,) = (~clipped & (cov > config.min) & (cov < config.max)).nonzero(as_tuple=True)
    return _flags(open_to[lots[open_to].argsort()[: _count(config.share, cov)]], len(cov))


def kl_cov(cov: Tensor, share: float) -> Tensor:
    return _flags(cov.argsort(descending=True, stable=True)[: _count(share, cov)], len(cov))


def _count(share: float, tokens: Tensor) -> int:
    return max(1, int(share * len(tokens)))


def _flags(chosen: Tensor, length: int) -> Tensor:
    return torch.zeros(length, dtype=torch.bool).index_fill_(0, chosen, True)
