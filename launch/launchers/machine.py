"""What this machine has: GPUs, cores, Transformer Engine, and an interpreter with SGLang."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from offbeat.configs.errors import ConfigError
from offbeat.configs.paths import user_path
from offbeat.configs.sections.engine import EngineConfig
from offbeat.configs.sections.train import TrainConfig, needs_transformer_engine
from offbeat.launch.placement.devices import Machine, Placement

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
_SGLANG_PROBE = (
    "import json, importlib.util as u, importlib.metadata as m; "
    "print(json.dumps(u.find_spec('sglang') and m.version('sglang')))"
)


def this_machine() -> Machine:
    has_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    sizes = _probe(sys.executable, _CUDA_PROBE)["sizes"] if has_driver else []
    return Machine(len(sizes), _cores(), min(sizes, default=0))


def gpu_names(count: int) -> list[str]:
    """Our GPUs, as CUDA_VISIBLE_DEVICES must name them to a child."""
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


def check_transformer_engine(train: TrainConfig, device: str) -> None:
    if not (setting := needs_transformer_engine(train)):
        return
    if device != "cuda":
        raise ConfigError(f"{setting} needs GPUs, and the job has none. Unset it.")
    if importlib.util.find_spec("transformer_engine") is None:
        raise ConfigError(
            f"{setting} needs Transformer Engine, which {sys.executable} lacks. Unset it, or run "
            "`bash requirements/install_gpu.sh DIR` in offbeat's source folder."
        )


def sglang_python(engine: EngineConfig) -> str:
    # Links stay unresolved: a virtual environment's interpreter is one.
    return str(user_path(engine.python)) if engine.python else sys.executable


def check_sglang_version(engine: EngineConfig) -> None:
    python = sglang_python(engine)
    if shutil.which(python) is None:
        raise ConfigError(f"engine.python={python} is not a program. Give ENVIRONMENT/bin/python.")
    version = _probe(python, _SGLANG_PROBE)
    if version is None:
        installer = Path(__file__).parents[2] / "rollout/engines/sglang_server/install_cpu.sh"
        raise ConfigError(
            f"{python} has no SGLang. For GPUs, run `pip install '.[sglang]'` in offbeat's source "
            f"folder. For a CPU, run `bash {installer} DIR` and add engine.python=DIR/bin/python."
        )
    if version.startswith("0."):
        raise ConfigError(f"{python} has SGLang {version}, and offbeat needs 1.0.1.")


def check_sglang(engine: EngineConfig, placement: Placement) -> None:
    check_sglang_version(engine)
    python = sglang_python(engine)
    if placement.device == "cuda" and placement.transport == "broadcast":
        ours, theirs = (_probe(p, _CUDA_PROBE)["nccl"] for p in (sys.executable, python))
        if ours != theirs:
            raise ConfigError(
                f"The learner has NCCL {ours} and engine.python has {theirs or 'none'}, so they "
                "can't share a group. Install the same torch in both, or set sync.transport=disk."
            )


@functools.cache
def _probe(python: str, code: str) -> Any:
    """Ask another process, so that the controller never loads torch."""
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
