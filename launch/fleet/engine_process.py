"""The command and environment that start each kind of engine."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from offbeat.launch.launchers.host import HostInfo
from offbeat.launch.launchers.machine import sglang_python
from offbeat.launch.preflight import Job
from offbeat.rollout.engines import sglang_server
from offbeat.rollout.lifeline import python_module

_SHARED_GPU_MEMORY = 0.3  # the share that SGLang takes of a GPU that the learner uses too


@dataclass(frozen=True)
class EngineSite:
    """Where an engine runs, or one part of an engine that spans nodes."""

    host: HostInfo
    port: int
    part: int = 0  # the first serves the requests
    parts: int = 1
    meeting: str | None = None  # HOST:PORT at which the parts find each other


def engine_process(
    job: Job, index: int, site: EngineSite, token: str
) -> tuple[list[str], dict[str, str]]:
    """The environment holds only what is added to the node's own."""
    engine, placement = job.config.engine, job.placement
    flags = ["--model-path", str(job.model_dir), "--port", str(site.port), "--dtype", job.dtype]
    flags += ["--host", site.host.address, "--device", placement.device]
    env = {
        "SGLANG_API_KEY": token,
        "SGLANG_ADMIN_API_KEY": token,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if engine.kind == "embedded":
        flags += ["--threads", str(placement.engine_threads)]
        return [*python_module("offbeat.launch.roles.engine"), *flags, *engine.args], env

    flags += ["--tp-size", str(engine.tp)]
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
    env["SGLANG_HOST_IP"] = site.host.address
    env["TMPDIR"] = site.host.scratch  # it leaves its sockets behind
    if site.meeting:
        flags += ["--nnodes", str(site.parts), "--node-rank", str(site.part)]
        flags += ["--dist-init-addr", site.meeting]
    else:  # Its default TCP store listens on every interface. A file store opens no port.
        env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{site.host.scratch}/{site.port}"
    script = Path(sglang_server.__file__).with_name("serve.py")
    return [python, str(script), *flags, *engine.args], env
