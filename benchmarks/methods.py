"""Sweep methods and lags on the quickstart task, distil one result, and write tables and a plot.

Usage: python -m benchmarks.methods [--dir FOLDER] [--plot FILE.svg] [OVERRIDE ...]
The same command with the same folder goes on where it stopped.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from tests.support.running import OFFBEAT, Folder

COMMON = ["recipe=quickstart", "checkpoint.keep=0"]
METHODS = ["method=grpo,gspo,cispo,rloo,ppo"]
SHORTER = "train.steps=20"
LAGS = [SHORTER, "staleness.max_lag=0,2,8", "method.correction.weight=token,none"]
WINDOW = 3  # steps that the plot averages


def train(*overrides: str) -> dict:
    command = [*OFFBEAT, "train", "--json", *COMMON, *overrides]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def sweep(folder: Path, *overrides: str) -> dict[tuple[str, ...], Folder]:
    """Run a sweep, and return each trial's folder by its swept values."""
    trials = train("-m", "eval.at_start=false", *overrides, f"run.dir={folder}")["trials"]
    return {
        tuple(item.partition("=")[2] for item in trial["overrides"]): Folder(Path(trial["run_dir"]))
        for trial in trials
    }


def mean(lines: list[dict], name: str) -> float:
    return statistics.fmean(line[name] for line in lines if line[name] is not None)


def table(header: str, runs: dict[tuple[str, ...], Folder]) -> None:
    print(
        f"\n| {header} | Steps | Held-out score | Reward, last 5 steps | Mean lag | `mismatch/kl` |"
    )
    print("|---" * (header.count("|") + 6) + "|")
    for values, run in runs.items():
        lines = run.metrics
        print(
            f"| {' | '.join(values)} | {len(lines)} | {run.evals[-1]['score']:.2f} "
            f"| {mean(lines[-5:], 'sampled/reward'):.2f} | {mean(lines, 'lag/mean'):.1f} "
            f"| {mean(lines, 'mismatch/kl'):.3f} |"
        )


def plot(methods: dict, lags: dict, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    def curve(run: Folder) -> tuple[range, list[float]]:
        lines = run.metrics
        steps = range(1, len(lines) + 1)
        return steps, [mean(lines[max(0, s - WINDOW) : s], "sampled/reward") for s in steps]

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for (name,), run in methods.items():
        left.plot(*curve(run), label=name)
    colours = {lag: f"C{index}" for index, lag in enumerate(sorted({lag for lag, _ in lags}))}
    for (lag, weight), run in lags.items():
        label, style = ("corrected", "-") if weight == "token" else ("uncorrected", "--")
        right.plot(*curve(run), style, color=colours[lag], label=f"lag {lag}, {label}")
    left.set(title="Methods at lag 1", ylabel=f"Reward, mean of {WINDOW} steps", ylim=(0, 1))
    right.set(title="grpo at three lags")
    for axes in (left, right):
        axes.set(xlabel="Step")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="best")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def distil(folder: Path, teacher: Folder, overrides: list[str]) -> None:
    settings = [SHORTER, "method=distill", f"method.teacher.path={teacher.dir / 'model'}"]
    train(*settings, *overrides, f"run.dir={folder}")
    lines, (before, after) = Folder(folder).metrics, Folder(folder).evals
    print(
        f"\nDistilling a teacher that scores {teacher.evals[-1]['score']:.2f}: the held-out score "
        f"went from {before['score']:.2f} to {after['score']:.2f}, and teacher/kl from "
        f"{lines[0]['teacher/kl']:.2f} in the first step to {mean(lines[-5:], 'teacher/kl'):.2f} "
        "in the last five."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/methods"))
    parser.add_argument("--plot", type=Path, default=Path("docs/methods.svg"))
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    methods = sweep(args.dir / "methods", *METHODS, *args.overrides)
    # Once nearly every group is all right, DAPO's filter leaves none, which ends a run.
    dapo = train("method=dapo", SHORTER, *args.overrides, f"run.dir={args.dir / 'dapo'}")
    methods["dapo",] = Folder(Path(dapo["run_dir"]))
    table("Method", methods)
    distil(args.dir / "distill", methods["grpo",], args.overrides)
    lags = sweep(args.dir / "lags", *LAGS, "staleness.allow_uncorrected=true", *args.overrides)
    table("Lag bound | Weight", lags)
    plot(methods, lags, args.plot)
