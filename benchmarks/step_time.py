"""Step time and memory of offbeat and of TRL's GRPOTrainer, one after the other, on one job.

The job: SmolLM2-135M-Instruct in float32, 4 prompts of 8 samples a step, up to 16 new tokens, no KL
term, no gradient checkpointing. A step's time covers generation, learning and, for offbeat, the
sync. offbeat runs two steps more than are counted, so the last counted ones share the cores with
generation as they would in a long run. Memory is the peak sum of all processes' resident sets.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from offbeat.launch.process_setup import prepare_process
from offbeat.rollout.data.builtin import BUILTIN_TASKS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peak_gb(command, log):
    """Run the command to its end."""
    env, peak = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, 0
    with log.open("w") as file:
        process = psutil.Popen([*map(str, command)], env=env, stdout=file, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(log.read_text())
    return peak / 1e9


def run_offbeat(data, steps, scratch):
    overrides = {
        "model.path": MODEL,
        "model.dtype": "float32",
        "data.train": data,
        "reward": "number",
        "train.steps": steps + 2,
        "train.prompts_per_step": 4,
        "train.lr": 2e-5,
        "rollout.samples_per_prompt": 8,
        "rollout.max_new_tokens": 16,
        "run.dir": scratch / "run",
    }
    command = [
        sys.executable,
        "-m",
        "offbeat",
        "train",
        *(f"{k}={v}" for k, v in overrides.items()),
    ]
    memory = peak_gb(command, scratch / "offbeat.log")
    lines = (scratch / "run/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["time/step"] for line in lines[:steps]], memory


def run_trl(data, steps, scratch):
    script, out = Path(__file__).with_name("trl_grpo.py"), scratch / "trl.json"
    command = [
        sys.executable,
        script,
        "--model",
        MODEL,
        "--data",
        data,
        "--steps",
        steps,
        "--out",
        out,
    ]
    memory = peak_gb(command, scratch / "trl.log")
    return json.loads(out.read_text()), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="JSONL of prompt and answer; default builtin:largest"
    )
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    prepare_process()

    means = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = args.data or scratch / "train.jsonl"
        if not args.data:
            data.write_text(
                "".join(json.dumps(row) + "\n" for row in BUILTIN_TASKS["largest"]("train"))
            )
        for trainer, run in (("offbeat", run_offbeat), ("TRL", run_trl)):
            times_s, memory = run(data, args.steps, scratch)
            means[trainer] = statistics.mean(times_s)
            each = " ".join(f"{seconds:.1f}" for seconds in times_s)
            print(
                f"{trainer:8}{means[trainer]:6.2f} s a step  {memory:5.2f} GB  ({each})", flush=True
            )
    print(f"A step of offbeat takes {means['offbeat'] / means['TRL']:.3f} of TRL's time.")


if __name__ == "__main__":
    main()
