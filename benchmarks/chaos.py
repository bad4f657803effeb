"""Kill or freeze random engines, actors and learner ranks of real runs, and check each outcome.

Usage: python -m benchmarks.chaos [--faults 50] [--seed 0]
"""

import argparse
import itertools
import json
import random
import re
import shutil
import signal
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.running import Run, assert_all_end, paused_in, wait_until
from tests.support.tiny import change, make_model, write_tasks

ROLES = ("engine", "actor", "learner")
PHASES = ("wait", "update", "sync", "save")  # generation, training, sync and saving
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
LAYOUTS = ("parallel.pp=2", "parallel.tp=2", "parallel.dp=2")
LAGS = (1, 0, 3)
TASKS = 24
STEPS_PER_FAULT = 7
STALL_TIMEOUT_S = 8


@dataclass(frozen=True)
class Fault:
    """A signal to send to one process of a role, during one phase of a step."""

    role: str
    phase: str
    sent: signal.Signals


def draw_faults(count: int, rng: random.Random) -> list[Fault]:
    """Draw faults at random, so that every kind comes once before any kind comes twice."""
    mixes = [Fault(*mix) for mix in itertools.product(ROLES, PHASES, SIGNALS)]
    rounds = (rng.sample(mixes, len(mixes)) for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(rounds), count))


def working(run: Run, role: str) -> list[str]:
    """Name a role's two processes, except any whose replacement is still starting."""
    events = re.findall(r"Replacing (\S+)\.|(\S+) has joined", run.output.split("Restart")[-1])
    is_up = {down or up: bool(up) for down, up in events}
    return [name for name in (f"{role}-0", f"{role}-1") if is_up.get(name, True)]


def inject(run: Run, fault: Fault, rng: random.Random) -> float:
    """Cause a fault, and return the seconds until the run has made two more steps."""
    name = rng.choice(wait_until(lambda: working(run, fault.role), 120, f"a live {fault.role}"))
    victim, noticed = run.role(name), "Restart" if fault.role == "learner" else f"Replacing {name}"
    with paused_in(run, fault.phase, rng.uniform(0, 0.05)):
        step, seen, start = len(run.metrics), run.output.count(noticed), time.monotonic()
        victim.send_signal(fault.sent)
    run.wait_for_output(noticed, seen + 1)
    assert_all_end([victim], 60)
    run.wait_for_step(step + 2)
    return time.monotonic() - start


def survive(
    folder: Path, faults: list[Fault], layout: str, max_lag: int, rng: random.Random
) -> list[float]:
    """Inject faults into one run with two of each role, and return the delay after each fault.

    Raises AssertionError unless the run ends as it would have without the faults.
    """
    model = make_model(folder / "model")
    tasks = write_tasks(folder / "tasks.jsonl", TASKS)
    steps = STEPS_PER_FAULT * len(faults) + 6
    job = [f"train.steps={steps}", f"staleness.max_lag={max_lag}", layout]
    trials = [
        "engine.count=2",
        "rollout.actors=2",
        "rollout.max_new_tokens=40",
        "sync.bucket_mb=0.004",
        "checkpoint.every=2",
        f"recovery.restarts={len(faults)}",
        f"run.stall_timeout_s={STALL_TIMEOUT_S}",
    ]
    with Run(folder, model, tasks, *job, *trials) as run:
        run.wait_for_step(2)
        delays = [inject(run, fault, rng) for fault in faults]
        everyone = run.descendants()
        run.finish()
    assert_all_end(everyone)
    run.assert_whole(steps, max_lag, TASKS)
    assert run.output.count("Restart") == sum(fault.role == "learner" for fault in faults)
    assert not any(line["episodes/failed"] for line in run.metrics)
    fresh = [line for line in run.metrics if line["lag/max"] == 0 and line["tokens/computed"]]
    assert all(line["mismatch/kl"] < 1e-8 for line in fresh)

    # The weights are those that the recorded steps give, so none was applied twice or not at all.
    replay = Run(folder / "replay", model, tasks, *job, f"data.replay={run.dir}").finish()
    wanted = change(replay.dir / "model", model)
    assert (change(run.dir / "model", model) - wanted).norm() <= 1e-4 * wanted.norm()
    return delays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--faults-per-run", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    faults, delays = draw_faults(args.faults, rng), []
    root = Path(tempfile.mkdtemp(prefix="chaos-"))
    setups = itertools.cycle(itertools.product(LAGS, LAYOUTS))
    for start in range(0, len(faults), args.faults_per_run):
        batch = faults[start : start + args.faults_per_run]
        described = ", ".join(f"{f.sent.name} {f.role} in {f.phase}" for f in batch)
        max_lag, layout = next(setups)
        print(f"{root / str(start)} at {layout}, lag {max_lag}: {described}", flush=True)
        delays += survive(root / str(start), batch, layout, max_lag, rng)
    kinds = [f"{fault.sent.name} {fault.role}" for fault in faults]
    report = {
        kind: {
            "faults": count,
            "median_delay_s": round(
                statistics.median(d for k, d in zip(kinds, delays, strict=True) if k == kind), 1
            ),
        }
        for kind, count in sorted(Counter(kinds).items())
    }
    shutil.rmtree(root)  # after a failure, the run folders stay for inspection
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
