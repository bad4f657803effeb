"""Train a small random model with `offbeat train` on the embedded engine, on one device.

The reward is the share of lower-case letters in a reply, which such a model learns in a few steps.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu.section import Bench, Results
from benchmarks.gpu.worker import Failure
from offbeat.runtime import child_process
from offbeat.runtime.machine import gpu_names

PACKAGES = ("aiohttp", "psutil")  # that a run needs, and the other sections don't
MOST_KL = 1e-3  # between the engine and the learner, with the same weights

_SHAPES = {
    "cuda": {
        "hidden_size": 256,
        "intermediate_size": 512,
        "head_dim": 64,
        "initializer_range": 0.04,
    },
    "cpu": {"num_hidden_layers": 2},
}
_SETTINGS = ["engine=embedded", "train.steps=8", "staleness.max_lag=0", "sync.verify_every=1"]
_SETTINGS += ["train.prompts_per_step=8", "rollout.samples_per_prompt=8"]
_LR = {"cuda": 5e-4, "cpu": 3e-3}
_LOG_TAIL = 3000


def missing_packages() -> str | None:
    """Return a message that names the packages which this section lacks, if there are any."""
    if missing := " ".join(name for name in PACKAGES if not importlib.util.find_spec(name)):
        return f"The train section needs more packages: {sys.executable} -m pip install {missing}"
    return None


def train(bench: Bench) -> Results:
    if message := missing_packages():
        raise Failure(message)
    from tests.support.running import ROOT, Folder, tiny_job

    folder, log = bench.scratch / "train", bench.scratch / "train.log"
    model, tasks = bench.worker.call(_make_inputs, folder, bench.device.type)
    run = Folder(folder / "run")
    settings = [*tiny_job(model, tasks), *_SETTINGS, f"run.dir={run.dir}"]
    settings += [f"train.lr={_LR[bench.device.type]}", *bench.overrides]
    command = [*child_process.python_module("offbeat"), "train", *settings]
    gpus = gpu_names(1) if bench.device.type == "cuda" else []
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    with (
        log.open("w") as file,
        child_process.running(command, cwd=ROOT, env=env, stdout=file, stderr=file) as process,
    ):
        try:
            code = process.wait(bench.worker.deadline - time.monotonic())
            fault = code and child_process.describe_exit(code)
        except subprocess.TimeoutExpired:
            fault = "passed its deadline"
    yield "output", log.read_text().splitlines()
    yield "metrics", (metrics := run.metrics)
    if fault:
        logs = [log, *sorted(run.dir.glob("logs/*.log"))]
        tails = (f"\n--- {path.name}\n{path.read_text()[-_LOG_TAIL:]}" for path in logs)
        raise Failure(f"offbeat train {fault}.{''.join(tails)}")
    rewards = [line["reward/mean"] for line in metrics]
    # A step whose groups all have equal rewards trains nothing, and so compares nothing.
    kls = [line["mismatch/kl"] for line in metrics if line["mismatch/kl"] is not None]
    first, last = statistics.mean(rewards[:2]), statistics.mean(rewards[-2:])
    yield "first_reward", first
    yield "last_reward", last
    yield "largest_mismatch_kl", max(kls, default=None)
    if f"on {bench.device.type}" not in log.read_text():
        raise Failure(f"The run was not on {bench.device.type}.")
    if not kls or not all(kl < MOST_KL for kl in kls):
        raise Failure(f"The engine and the learner disagree: mismatch/kl is {kls}.")
    if not last > first:
        raise Failure(f"The reward did not rise: it went from {first:.3f} to {last:.3f}.")


def _make_inputs(folder: Path, device_type: str) -> tuple[Path, Path]:
    from tests.support.tiny import make_model, write_tasks

    model = make_model(folder / "model", "qwen3", **_SHAPES[device_type])
    return model, write_tasks(folder / "tasks.jsonl", 64)
