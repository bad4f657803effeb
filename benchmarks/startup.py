"""Time `offbeat train recipe=quickstart` from its launch to the first line of metrics.jsonl.

Run the quickstart once beforehand, so that the model is in the cache.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def first_step(overrides: list[str]) -> tuple[float, dict[str, float]]:
    """Launch a run, and return the seconds until its first step ended, and its metrics."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        metrics = Path(folder) / "run" / "metrics.jsonl"
        job = ["recipe=quickstart", *overrides, f"run.dir={metrics.parent}"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "offbeat", "train", *job]
        with subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process:
            try:
                while not (metrics.exists() and "\n" in metrics.read_text()):
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(f"It ended before its first step:\n{log.read()}")
                    time.sleep(0.05)
                return time.perf_counter() - start, json.loads(metrics.read_text().split("\n")[0])
            finally:
                process.kill()  # and its children follow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--launches", type=int, default=3)
    args = parser.parse_args()
    if args.launches < 1:
        parser.error("--launches must be 1 or more.")
    times_s = []
    for _ in range(args.launches):
        total_s, step = first_step(args.overrides)
        times_s.append(total_s)
        parts = ", ".join(f"{k} {v:.1f}" for k, v in step.items() if k.startswith("time/"))
        print(f"{total_s:.1f} s: {total_s - step['time/step']:.1f} before the step, {parts}")
    print(f"Median: {statistics.median(times_s):.1f} s")


if __name__ == "__main__":
    main()
