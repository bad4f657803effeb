"""Compare offbeat with TRL's GRPOTrainer on one job, by step time and by time to a score.

The job: SmolLM2-135M-Instruct in float32, 4 prompts of 8 samples a step, up to 16 new tokens, no KL
term, no gradient checkpointing. Each trainer scores the held-out prompts greedily every 5 steps,
and is stopped at the first score of 0.8. That wall time counts from the launch, and includes the
scoring. Step times leave the scoring out. offbeat scores beside its steps, so they are timed in a
run of their own. Memory is the peak sum of all resident sets.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from offbeat.rollout.data.builtin import BUILTIN_TASKS
from offbeat.runtime.process_setup import prepare_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMED_STEPS, EVAL_EVERY, MAX_STEPS = 10, 5, 100


class Figures(NamedTuple):
    """One trainer's results at one seed."""

    step_s: float
    score_s: float
    score_step: int
    peak_gb: float


def offbeat_command(data, seed, out, scores=True):
    overrides = {
        "model.path": MODEL,
        "model.dtype": "float32",
        "data.train": data / "train.jsonl",
        "reward": "number",
        "train.steps": MAX_STEPS,
        "train.prompts_per_step": 4,
        "train.lr": 2e-5,
        "train.seed": seed,
        "rollout.samples_per_prompt": 8,
        "rollout.max_new_tokens": 16,
        "checkpoint.keep": 0,
        "run.dir": out,
    }
    if scores:
        overrides |= {"data.eval": data / "test.jsonl", "eval.every": EVAL_EVERY}
        overrides["eval.at_start"] = "false"  # as TRL's script has it
    return ["-m", "offbeat", "train", *(f"{key}={value}" for key, value in overrides.items())]


def lines(path):
    """Read the complete lines of a JSONL file that may still be growing."""
    return [json.loads(x) for x in path.read_text().split("\n")[:-1]] if path.exists() else []


def race(command, out, target):
    """Run a trainer until it has made the timed steps and scored `target`, and then kill it.

    Both trainers write metrics.jsonl and eval.jsonl into `out`. A target of 0 needs no score.
    """
    log, peak, reached = out.with_suffix(".log"), 0, None if target else (math.nan, 0)
    env, start = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, time.perf_counter()
    with log.open("w") as file:
        command = [sys.executable, *map(str, command)]
        process = psutil.Popen(command, env=env, stdout=file, stderr=subprocess.STDOUT)
        try:
            while not (reached and len(lines(out / "metrics.jsonl")) >= TIMED_STEPS):
                if process.poll() is not None:
                    sys.exit(f"It ended below a score of {target}:\n{log.read_text()}")
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
                for line in lines(out / "eval.jsonl"):
                    if line["score"] >= target and not reached:
                        reached = time.perf_counter() - start, line["version"]
                time.sleep(0.5)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()
    step_s = statistics.mean(x["time/step"] for x in lines(out / "metrics.jsonl")[:TIMED_STEPS])
    return Figures(step_s, *reached, peak / 1e9)


def run_offbeat(data, seed, out, target):
    figures = race(offbeat_command(data, seed, out, scores=False), out, target=0)
    steps = lines(out / "metrics.jsonl")[:TIMED_STEPS]
    computed, total, flat = (
        sum(line[name] for line in steps)
        for name in ("tokens/computed", "tokens/total", "groups/flat")
    )
    print(f"offbeat's learner computed {computed} of {total} tokens, and skipped {flat} groups")
    if not target:
        return figures
    out = out.with_name(f"{out.name}-scored")
    return race(offbeat_command(data, seed, out), out, target)._replace(step_s=figures.step_s)


def run_trl(data, seed, out, target):
    script, eval_every = (
        Path(__file__).with_name("trl_grpo.py"),
        EVAL_EVERY if target else MAX_STEPS,
    )
    return race([script, MODEL, data, seed, MAX_STEPS, eval_every, out], out, target)


def builtin_data(folder):
    for split, name in (("train", "train.jsonl"), ("eval", "test.jsonl")):
        rows = BUILTIN_TASKS["largest"](split)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def main():
    trainers = {"offbeat": run_offbeat, "TRL": run_trl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--score", type=float, default=0.8, help="0 stops after 10 steps")
    parser.add_argument("--trainers", nargs="+", choices=trainers, default=[*trainers])
    args = parser.parse_args()
    prepare_process()

    results = {trainer: [] for trainer in args.trainers}
    with tempfile.TemporaryDirectory() as name:
        data = args.data.resolve() if args.data else builtin_data(Path(name))
        for seed in args.seeds:
            for trainer, runs in results.items():
                out = Path(name) / f"{trainer}-{seed}"
                runs.append(trainers[trainer](data, seed, out, args.score))
                row = "{:8} seed {}: {:.2f} s a step, score in {:.0f} s at step {}, {:.1f} GB"
                print(row.format(trainer, seed, *runs[-1]), flush=True)
    if len(results) == len(trainers):
        for column, measure in enumerate(("a step", "the score")[: 1 + bool(args.score)]):
            ours, theirs = (statistics.median(r[column] for r in results[t]) for t in trainers)
            print(f"Median time for {measure}: {theirs / ours:.1f} times faster than TRL")


if __name__ == "__main__":
    main()
