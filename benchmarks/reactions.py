"""Count the experiments that it takes to find one of the best 1% of a pool's conditions.

For each seed the pools come in a random order. In each, 8 random conditions are given, and a
chooser picks 32 more, one at a time. All choosers get the same order and the same 8, which count
as experiments. A miss counts as 40. Choosers see a yield only by running its experiment.
"""

import argparse
import json
import random
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from offbeat.configs.errors import OffbeatError
from offbeat.configs.sections.improve import ImproveConfig
from offbeat.improving.adapters.reactions import Reactions
from offbeat.improving.domain import read_tasks
from offbeat.improving.play import Guide, select
from offbeat.improving.records import Candidate
from offbeat.rollout.selection.world_model.model import WorldModel
from offbeat.rollout.selection.world_model.transition import Transition

GIVEN, BUDGET = 8, 40


def at_random(earlier, given, seed):
    return lambda state, untried, tried: untried[0]


def guided(earlier, given, seed, **options):
    """Choose as `offbeat improve` does, with a world model of all experiments so far."""
    world = WorldModel.fit([*earlier, *given], seed, **options)
    guide = Guide(world, ImproveConfig().guidance, Reactions.optimism)

    def choose(state, untried, tried):
        candidates = [Candidate(action, 0.0) for action in untried]
        return select(state, candidates, tried[len(given) :], guide)[0].action

    return choose


def without_latent_loss(earlier, given, seed):
    return guided(earlier, given, seed, latent_weight=0)


def without_carry_over(earlier, given, seed):
    return guided([], given, seed)


def gaussian_process(earlier, given, seed):
    """Choose by expected improvement, under a Gaussian process of this pool's results alone.

    Its kernel is fixed, and depends on the number of conditions in which two actions differ.
    """
    normal = statistics.NormalDist()

    def kernel(these, those):
        left, right = (np.array([[*map(hash, a.splitlines())] for a in x]) for x in (these, those))
        return np.exp(-0.5 * (left[:, None] != right).sum(2))

    def choose(state, untried, tried):
        actions, yields = [t.action for t in tried], np.array([t.outcome for t in tried])
        yields = (yields - yields.mean()) / (yields.std() or 1)
        across = kernel(untried, actions)
        gain = np.linalg.solve(kernel(actions, actions) + 0.1 * np.eye(len(tried)), across.T).T
        spread = np.sqrt(1 - (gain * across).sum(1))
        ahead = (gain @ yields - yields.max()) / spread
        return untried[np.argmax(spread * [z * normal.cdf(z) + normal.pdf(z) for z in ahead])]

    return choose


CHOOSERS = {
    "guided": guided,
    "random": at_random,
    "gaussian_process": gaussian_process,
    "without_latent_loss": without_latent_loss,
    "without_carry_over": without_carry_over,
}


def campaign(name, adapter, pools, seed):
    """Search every pool with the named chooser, and return the experiments that each pool took."""
    torch.set_num_threads(1)
    rng, earlier, counts = random.Random(seed), [], []

    def experiment(pool, action):
        feedback = adapter.evaluate(pool, [], action)
        return Transition(adapter.start(pool), action, feedback.observation, feedback.score)

    for pool in rng.sample(pools, len(pools)):
        order = rng.sample(adapter.actions(pool), len(pool.yields))
        tried, untried = [experiment(pool, action) for action in order[:GIVEN]], order[GIVEN:]
        choose = CHOOSERS[name](earlier, [*tried], seed)
        while untried and len(tried) < BUDGET:
            untried.remove(action := choose(adapter.start(pool), untried, tried))
            tried.append(experiment(pool, action))
        earlier += tried
        good = sorted(pool.yields.values())[-max(1, len(order) // 100)]
        counts.append(next((n for n, t in enumerate(tried, 1) if t.outcome >= good), BUDGET))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument(
        "--context", nargs="+", default=["Electrophile_SMILES", "Nucleophile_SMILES"]
    )
    parser.add_argument("--outcome", default="yield")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=CHOOSERS, default=[*CHOOSERS])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    adapter, means = Reactions(args.outcome, args.context), {}
    try:
        pools = read_tasks(adapter, args.table)
    except OffbeatError as error:
        sys.exit(str(error))
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    with ProcessPoolExecutor(2) as workers:
        for name in args.only:
            runs = [workers.submit(campaign, name, adapter, pools, seed) for seed in seeds]
            by_seed = np.array([np.mean(run.result()) for run in runs])
            means[name] = round(float(by_seed.mean()), 2)
            error = by_seed.std() / max(1, len(seeds) - 1) ** 0.5
            line = f"{name:<22}{means[name]:.1f} ± {error:.1f}"
            print(line, file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(means))


if __name__ == "__main__":
    main()
