"""Replicas that share experts wait for one another in every microbatch, so those must be even."""

import itertools
import random

import numpy as np
import pytest
from msgspec.structs import replace

from offbeat.configs.compose import compose
from offbeat.trainer.flops import prefix_flops, training_flops
from offbeat.trainer.packing import Packer
from tests.support.published import architecture
from tests.trainer.test_packing import random_sequences, sequence


def lognormal_batch(seed, config):
    """By replica. Each takes the longest group that is left when it has the fewest tokens."""
    shape = (config.train.prompts_per_step, config.rollout.samples_per_prompt)
    lengths = np.random.default_rng(seed).lognormal(np.log(8000), 0.8, shape)
    lengths = lengths.clip(2, config.rollout.max_new_tokens).astype(int)
    replicas = [[] for _ in range(config.parallel.dp)]
    for group in np.argsort(-lengths.sum(1)):
        lightest = min(replicas, key=lambda sequences: sum(len(s.tokens) for s in sequences))
        for answer, length in enumerate(lengths[group]):
            lightest.append(sequence(np.repeat([group, 1000 + answer], [200, length]), 200))
    return replicas


@pytest.mark.parametrize("seed", [0, 1])
def test_waits_add_at_most_a_twentieth_on_30b_a3b(tmp_path, seed):
    config = compose(["recipe=qwen3-30b-a3b"])
    model, capacity = architecture(config.model.path, tmp_path), config.train.microbatch_tokens
    packers = [Packer(s, True, cost=prefix_flops(model)) for s in lognormal_batch(seed, config)]
    count = max(packer.best_count(capacity, config.parallel.pp) for packer in packers)
    flops = np.zeros((len(packers), count))
    for mine, packer in zip(flops, packers, strict=True):
        costs = [training_flops(model, pack) for pack in packer.packs(capacity, count)]
        mine[: len(costs)] = costs
    p = config.parallel
    by_expert_group = flops.reshape(-1, p.ep // (p.tp * p.cp), count)
    with_waits = by_expert_group.max(1).sum() / by_expert_group.mean(1).sum()
    print(
        f"{with_waits:.3f} of the work, and {flops.max(0).sum() / flops.mean(0).sum():.3f} over all"
    )
    assert with_waits <= 1.05


def test_the_cost_of_a_prefix_is_that_of_its_layers(tmp_path):
    model = architecture("Qwen/Qwen3-8B", tmp_path)
    for windows, tokens in itertools.product([(None,) * 36, (None, 100) * 18], (1, 100, 777)):
        model = replace(model, windows=windows)
        (pack,) = Packer([sequence([0] * (tokens + 1), tokens)], True).packs(999)
        logits = 6 * model.vocab_size * model.hidden_size
        assert prefix_flops(model)(tokens) == training_flops(model, pack) - logits


def test_no_other_cuts_make_the_dearest_microbatch_cheaper():
    def cost(tokens):
        return tokens * (tokens + 50)

    for seed in range(100):
        rng = random.Random(seed)
        sequences, count = random_sequences(rng)[:8], rng.randint(1, 4)
        packs = Packer(sequences, False, cost=cost).packs(10**6, count)
        costs = [sum(map(cost, pack.branches)) for pack in packs]
        assert len(packs) <= count and costs == sorted(costs, reverse=True)
        inputs = [cost(len(ids)) for ids in sorted(s.tokens[:-1].tolist() for s in sequences)]
        cuts = itertools.combinations_with_replacement(range(len(inputs) + 1), count - 1)
        assert costs[0] == min(max(map(sum, np.split(inputs, cut))) for cut in cuts), seed
