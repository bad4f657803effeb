"""The command and environment that start each kind of engine."""

import os
import shutil
from pathlib import Path

from offbeat.launch.launchers.machine import sglang_python
from offbeat.launch.network import LOOPBACK
from offbeat.launch.preflight import Job
from offbeat.rollout.engines import sglang_server
from offbeat.rollout.lifeline import python_module

_SHARED_GPU_MEMORY = 0.3  # the share that SGLang takes of a GPU that the learner uses too


def engine_process(
    job: Job, index: int, port: int, token: str, scratch: Path
) -> tuple[list[str], dict[str, str]]:
    """The environment holds only what is added to the launcher's own."""
    engine, placement = job.config.engine, job.placement
    flags = ["--model-path", str(job.model_dir), "--port", str(port), "--dtype", job.dtype]
    flags += ["--device", placement.device]
    env = {
        "CUDA_VISIBLE_DEVICES": ",".join(placement.engine_gpus[index]),
        "SGLANG_API_KEY": token,
        "SGLANG_ADMIN_API_KEY": token,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if engine.kind == "embedded":
        flags += ["--threads", str(placement.engine_threads)]
        return [*python_module("offbeat.launch.roles.engine"), *flags, *engine.args], env

    flags += ["--host", LOOPBACK, "--tp-size", str(engine.tp)]
    flags += ["--random-seed", str((job.config.train.seed * 4096 + index) % 2**31)]
    flags += ["--log-level-http", "warning"]
    flags += ["--schedule-policy", "lpm"]  # so that requests share their prompts after a sync
    if placement.shares_gpus:
        flags += ["--mem-fraction-static", str(_SHARED_GPU_MEMORY)]
    if placement.device == "cpu" and engine.tp > 1:  # SGLang wants a core named for each rank
        cores = sorted(os.sched_getaffinity(0))
        mine = (cores[(index * engine.tp + rank) % len(cores)] for rank in range(engine.tp))
        env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, mine))
    python = sglang_python(engine)
    # SGLang builds kernels with the ninja of its own environment.
    env["PATH"] = f"{Path(shutil.which(python) or python).absolute().parent}:{os.environ['PATH']}"
    # Its default TCP store listens on every interface. A file store opens no port.
    env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/engine-{index}"
    script = Path(sglang_server.__file__).with_name("serve.py")
    return [python, str(script), *flags, *engine.args], env
