"""What this machine has: its GPUs, its cores and its Slurm job. Nothing here loads torch."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.configs.errors import ConfigError

_PROBE_TIMEOUT_S = 300
_CUDA_PROBE = (
    "import json, torch; n = torch.cuda.device_count(); "
    "sizes = [torch.cuda.get_device_properties(i).total_memory for i in range(n)]; "
    "print(json.dumps({'sizes': sizes, 'nccl': n and torch.cuda.nccl.version()[:3]}))"
)
_NO_CUDA = (
    "can't use the GPUs. Its torch must suit the NVIDIA driver, which for CUDA 13 is 580 or later. "
    "With CUDA_VISIBLE_DEVICES= the job runs on the CPU. It said"
)


@dataclass(frozen=True)
class Machine:
    """The GPUs and cores that a job may use on one machine."""

    gpus: int
    cores: float
    gpu_bytes: int = 0  # of the smallest; 0 if unknown


def this_machine() -> Machine:
    has_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    sizes = probe(sys.executable, _CUDA_PROBE)["sizes"] if has_driver else []
    return Machine(len(sizes), _cores(), min(sizes, default=0))


def gpu_names(count: int) -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES must name them to a child."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(count))
    return [name.strip() for name in names][:count]


def _cores() -> int:
    if os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        return int(os.environ["OMP_NUM_THREADS"])
    return usable_cores()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def this_job() -> tuple[str, int] | None:
    """The Slurm job's id, which a requeue keeps, and how often it has been requeued."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))


def nccl_version(python: str) -> list[int] | None:
    """The version of NCCL in an interpreter's torch, or None if it sees no GPU."""
    return probe(python, _CUDA_PROBE)["nccl"] or None


@functools.cache
def probe(python: str, code: str) -> Any:
    """Run code in another interpreter, and give the JSON that it prints last."""
    try:
        done = subprocess.run(
            [python, "-P", "-c", code], capture_output=True, text=True, timeout=_PROBE_TIMEOUT_S
        )
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"Can't run {python}: {error}") from None
    except (ValueError, IndexError):
        fault = _NO_CUDA if code == _CUDA_PROBE else "is no working Python 3.11+"
        raise ConfigError(f"{python} {fault}: {done.stderr[-500:]}") from None
