"""Compare the planner's estimates with measurements.

Usage: python -m benchmarks.plan published   compare with other projects' published figures
       python -m benchmarks.plan cpu         calibrate on one run here, and predict three others
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from offbeat.configs.compose import compose
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.planning import workload
from offbeat.planning.calibration import measured_times
from offbeat.planning.costs import LearnerCosts, PlannedJob
from offbeat.planning.hardware import describe_hardware
from offbeat.planning.table import Range
from tests.support.published import architecture
from tests.support.running import OFFBEAT, REWARDS

_STEP = "--prompt-tokens 100 rollout.samples_per_prompt=32"
_30B = (
    f"{_STEP} --gpus 32 --answer-tokens 3200 rollout.max_new_tokens=4096 train.prompts_per_step=64"
)
_COLOCATED = "engine.colocate=true staleness.max_lag=0"
# The model, what is compared, the published seconds, and the layout as far as it is stated.
CLUSTERS = [
    (
        "30B-A3B",
        "step_s",
        192,
        f"{_30B} {_COLOCATED} parallel.ep=8 parallel.tp=1 parallel.pp=1 engine.tp=2",
    ),
    (
        "30B-A3B",
        "step_s",
        152,
        f"{_30B} parallel.ep=8 parallel.tp=1 parallel.pp=2 parallel.dp=8 engine.tp=2",
    ),
    (
        "235B-A22B",
        "step_s",
        395,
        f"{_STEP} --gpus 128 --answer-tokens 5700 rollout.max_new_tokens=8192 "
        "train.prompts_per_step=16 "
        f"{_COLOCATED} parallel.tp=2 parallel.cp=2 parallel.ep=16 parallel.pp=8 engine.tp=16",
    ),
    (
        "30B-A3B",
        "sync_s",
        2.67,
        "--gpus 32 parallel.tp=4 parallel.ep=8 parallel.dp=4 engine.tp=8 engine.ep=8",
    ),
    (
        "235B-A22B",
        "sync_s",
        10.75,
        "--gpus 128 parallel.tp=4 parallel.pp=4 parallel.cp=2 parallel.ep=16 "
        "engine.tp=32 engine.ep=32",
    ),
    ("32B", "sync_s", 14.2, "--gpus 32"),
]
LEARNER_ALONE = {16_384: 11_900, 65_536: 10_150}  # Qwen3-0.6B: tokens a second, by length

# With a dense reward no group is skipped, and at this learning rate the lengths stay as they are.
CPU_JOB = (
    f"recipe=quickstart reward={REWARDS}:luck train.lr=1e-8 train.steps=6 data.eval=null "
    "checkpoint.keep=0 train.prompts_per_step=4 rollout.samples_per_prompt=4"
)
CPU_OTHERS = [
    "train.prompts_per_step=8",
    "rollout.samples_per_prompt=8 rollout.max_new_tokens=8",
    "staleness.max_lag=0 train.prompts_per_step=2 rollout.samples_per_prompt=8",
]


def offbeat(text: str) -> dict:
    return json.loads(subprocess.check_output([*OFFBEAT, *text.split(), "--json"]))


def compare(label: str, measured: float, estimate: dict) -> None:
    error = estimate["likely"] / measured - 1
    print(f"| {label} | {measured:.3g} | {Range(**estimate).describe('.3g')} | {error:+.0%} |")


def published(folder: Path) -> None:
    for name, kind, seconds, job in CLUSTERS:
        architecture(f"Qwen/Qwen3-{name}", folder)
        best = offbeat(f"plan model.path={folder} --gpu h100 {job}")["options"][0]
        compare(f"{name}, {best['learner']}; {best['engines']}: {kind}", seconds, best[kind])
    model = architecture("Qwen/Qwen3-0.6B", folder)
    for tokens, speed in LEARNER_ALONE.items():
        job = f"model.path=m data.train=d train.recompute=true rollout.max_new_tokens={tokens}"
        config = compose(job.split())
        work = workload.assumed(config.rollout, 1, tokens, 0)
        seconds = LearnerCosts(
            PlannedJob(config, model, describe_hardware("h100"), work)
        ).whole_batch_s()
        ours = config.train.prompts_per_step * config.rollout.samples_per_prompt * tokens / seconds
        print(f"| 0.6B at {tokens:,} | {speed:,} | {ours:,.0f} | {ours / speed - 1:+.0%} |")
    architecture("Qwen/Qwen3-235B-A22B", folder)
    start = time.monotonic()
    offbeat(f"plan model.path={folder} --gpu h100 --gpus 4096 train.prompts_per_step=1024")
    print(f"Planning Qwen3-235B on 4,096 GPUs took {time.monotonic() - start:.1f} s.")


def cpu(folder: Path) -> None:
    offbeat(f"train {CPU_JOB} run.dir={folder}/first")
    for number, change in enumerate(["", *CPU_OTHERS]):
        (option,) = offbeat(f"plan --from {folder}/first --gpu cpu {change}")["options"]
        run = offbeat(f"train {CPU_JOB} {change} run.dir={folder}/{number or 'first'}")
        measured = measured_times(RunFolder(Path(run["run_dir"])))
        compare(change or "The run that it was calibrated on", measured.step_s, option["step_s"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"published": published, "cpu": cpu}[sys.argv[1]](Path(temporary))
