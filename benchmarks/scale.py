"""Measure the quickstart's time and memory with a million rows, and with ten times its batch.

Run the quickstart once beforehand, so that the model is in the cache.
"""

import argparse
import contextlib
import csv
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.running import OFFBEAT, Folder

STEPS = 3
CASES = [(1_000, 6), (100_000, 6), (1_000_000, 6), (1_000, 60)]  # rows, prompts a step


def write_tasks(path: Path, rows: int) -> None:
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["prompt", "answer"])
        for _ in range(rows):
            a, b, c = rng.sample(range(10, 1000), 3)
            table.writerow([f"Which is the largest: {a}, {b} or {c}?", max(a, b, c)])


def memory_gib(root: psutil.Process) -> float:
    """Sum the memory of a process and its descendants, with shared pages counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):  # any of them may end meanwhile
        for process in [root, *root.children(recursive=True)]:
            total += process.memory_full_info().pss
    return total / 2**30


def measure(folder: Path, rows: int, prompts: int) -> str:
    tasks, written, log = folder / "tasks.csv", Folder(folder / "run"), folder / "log"
    write_tasks(tasks, rows)
    job = [f"data.train={tasks}", "data.eval=null", f"run.dir={written.dir}"]
    job += [f"train.steps={STEPS}", f"train.prompts_per_step={prompts}"]
    command = [*OFFBEAT, "train", "recipe=quickstart", *job]
    start, first_step_s, peak_gib = time.perf_counter(), 0.0, 0.0
    with log.open("w") as out, psutil.Popen(command, stdout=out, stderr=subprocess.STDOUT) as run:
        while run.poll() is None:
            peak_gib = max(peak_gib, memory_gib(run))
            if not first_step_s and written.metrics:
                first_step_s = time.perf_counter() - start
            time.sleep(1)
    if run.returncode:
        sys.exit(log.read_text())
    steps_s = [line["time/step"] for line in written.metrics if "time/step" in line]
    return (
        f"{rows:>9,} rows, {prompts:>2} prompts: {first_step_s - steps_s[0]:.0f} s before step 1, "
        f"{statistics.mean(steps_s):.1f} s a step, {peak_gib:.1f} GiB"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for rows, prompts in CASES:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(Path(folder), rows, prompts), flush=True)


if __name__ == "__main__":
    main()
