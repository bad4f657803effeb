"""Run the real command, and read what it wrote."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
REWARDS = ROOT / "tests/rewards.py"
OFFBEAT = [sys.executable, "-m", "offbeat"]


def torchrun(processes):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]


def wait_until(condition, timeout_s, what):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.05)
    return value


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Run:
    """A tiny job. Leaving the `with` block kills it, if it is still there."""

    def __init__(self, folder, model, tasks, *overrides, launcher=OFFBEAT, env=None):
        self.dir = folder / "run"
        self._log = folder / "output.txt"
        folder.mkdir(parents=True, exist_ok=True)
        settings = [
            f"model.path={model}",
            f"data.train={tasks}",
            f"reward={REWARDS}:letters",
            "train.steps=3",
            "train.prompts_per_step=4",
            "train.lr=3e-3",
            "rollout.samples_per_prompt=4",
            "rollout.max_new_tokens=12",
            f"run.dir={self.dir}",
        ]
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*launcher, "train", *settings, *overrides],
                cwd=folder,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            self.process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, code=0, timeout_s=300):
        with self:
            assert self.process.wait(timeout_s) == code, self.output
        return self

    def wait_for_step(self, step):
        def reached():
            assert self.process.poll() is None, self.output
            path = self.dir / "metrics.jsonl"
            return path.exists() and path.read_text().count("\n") >= step

        wait_until(reached, 300, f"step {step}")

    def descendants(self):
        return self.process.children(recursive=True)

    def find(self, word):
        """The process with this word in its command line, not the shell that guards it."""
        found = [p for p in self.descendants() if word in " ".join(p.cmdline())]
        return next(p for p in found if p.name() != "sh")

    @property
    def metrics(self):
        return read_lines(self.dir / "metrics.jsonl")

    @property
    def evals(self):
        return read_lines(self.dir / "eval.jsonl")

    def episodes(self, step):
        return read_lines(self.dir / f"episodes/step-{step:06}.jsonl")


def assert_all_end(processes, timeout_s=10):
    wait_until(lambda: not any(map(is_running, processes)), timeout_s, f"the end of {processes}")


def lags(episode, step):
    (sequence,) = episode["sequences"]
    pairs = zip(sequence["versions"], sequence["loss_mask"], strict=True)
    return [step - 1 - version for version, trained in pairs if trained]
