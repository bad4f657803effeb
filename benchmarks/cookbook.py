"""Serve SmolLM2-135M, and train on it with two recipes of tinker-cookbook and with backend=tinker.

Usage: python -m benchmarks.cookbook [math_rl] [chat_sl] [backend]
The first two need: pip install 'tinker-cookbook[math-rl]==0.8.1'
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from offbeat.runtime.process_setup import prepare_process
from tests.commands.serving.server import Server
from tests.support.running import OFFBEAT, Folder, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = f"model_name={MODEL} renderer_name=qwen3_instruct behavior_if_log_dir_exists=delete"
WINDOW = 3


def run_recipe(name: str, settings: str, metric: str, folder: Path) -> str:
    command = [sys.executable, "-m", f"tinker_cookbook.recipes.{name}.train"]
    command += [*COMMON.split(), *settings.split(), f"log_path={folder / name}"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    lines = read_lines(folder / name / "metrics.jsonl")
    values = [line[metric] for line in lines if metric in line]
    first, last = (statistics.fmean(part) for part in (values[:WINDOW], values[-WINDOW:]))
    return f"{metric} | {len(values)} | {first:.2f} | {last:.2f}"


def math_rl(folder: Path) -> str:
    settings = "env=arithmetic loss_fn=importance_sampling groups_per_batch=16 group_size=8"
    settings += " learning_rate=3e-4 max_steps=20"
    return run_recipe("math_rl", settings, "env/all/reward/total", folder)


def chat_sl(folder: Path) -> str:
    rng = random.Random(0)
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(240):
            numbers = rng.sample(range(100), 3)
            asked = {"role": "user", "content": f"Sort these numbers: {numbers}"}
            answer = {"role": "assistant", "content": " < ".join(map(str, sorted(numbers)))}
            print(json.dumps({"messages": [asked, answer]}), file=file)
    settings = f"dataset={folder}/chats.jsonl batch_size=16 learning_rate=3e-4"
    return run_recipe("chat_sl", settings, "train_mean_nll", folder)


def backend(folder: Path) -> str:
    command = [*OFFBEAT, "train", "recipe=quickstart", "backend=tinker", f"run.dir={folder}/run"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    before, after = Folder(folder / "run").evals
    return f"held-out score | {after['version']} | {before['score']:.2f} | {after['score']:.2f}"


if __name__ == "__main__":
    prepare_process()
    jobs = {job.__name__: job for job in (math_rl, chat_sl, backend)}
    with tempfile.TemporaryDirectory() as path, Server(Path(path), MODEL, name=MODEL) as server:
        os.environ.update(server.env)
        for name in sys.argv[1:] or jobs:
            start, row = time.monotonic(), jobs[name](Path(path))
            print(f"| {name} | {row} | {time.monotonic() - start:.0f} s |", flush=True)
