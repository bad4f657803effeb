"""Run one node of a Ray cluster that belongs to a single run."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from offbeat.configs.errors import RunError
from offbeat.runtime import child_process, network
from offbeat.runtime.child_process import short_temporary_folder
from offbeat.runtime.machine import Machine

_LOOPBACK = "127.0.0.2"  # Ray would replace 127.0.0.1 with an outward address
REAL_HOME = "OFFBEAT_HOME"

# Where grpc imports, `ray start` would also open its client server, always on port 10001.
_RAY_COMMAND = (
    "import sys; sys.modules['grpc'] = None; from ray.scripts.scripts import main; main()"
)
_START_TIMEOUT_S = 300
_STARTS = 3  # Ray gives up after 30 s, which a first import from a shared file system may take
_OBJECT_STORE_BYTES = 80 << 20  # about Ray's minimum. Nothing of ours goes through it


@dataclass(frozen=True)
class RayNode:
    """A running `ray start` process."""

    head: str  # the cluster's address
    process: "subprocess.Popen[bytes]"
    log: Path


class _GaveUp(RunError):
    """`ray start` exited before it was up, so another try may work."""


def use_token(token: str) -> None:
    """Make Ray require the run's token. Call it before Ray is imported."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)


@contextlib.contextmanager
def running(
    address: str,
    machine: Machine,
    head: str | None = None,
    local_caches: bool = False,
    is_over: Callable[[], bool] = lambda: False,
) -> Iterator[RayNode]:
    """Run a node that joins `head`, or is the head if there is none. Call `use_token` first.

    Ray tries for minutes to reach a head that is gone, so `is_over` ends the wait.
    """
    address = _LOOPBACK if address == network.LOOPBACK else address
    with contextlib.ExitStack() as stack:
        for attempt in range(1, _STARTS + 1):
            try:
                node = stack.enter_context(_started(address, machine, head, local_caches, is_over))
                break
            except _GaveUp:
                if attempt == _STARTS:
                    raise
        yield node


@contextlib.contextmanager
def _started(
    address: str,
    machine: Machine,
    head: str | None,
    local_caches: bool,
    is_over: Callable[[], bool],
) -> Iterator[RayNode]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(short_temporary_folder())
        flags = {
            "node-ip-address": address,
            "num-cpus": int(machine.cores),
            "num-gpus": machine.gpus,
            "object-store-memory": _OBJECT_STORE_BYTES,
            "temp-dir": folder,
            "include-log-monitor": "false",
            # The system picks every port, since other jobs may share this node.
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": 0,
        }
        if head:
            flags["address"] = head
        else:
            port = stack.enter_context(network.reserve_port(address)).getsockname()[1]
            flags |= {"port": port, "include-dashboard": "false"}
        command = [sys.executable, "-P", "-c", _RAY_COMMAND, "start", "--block"]
        command += ["--disable-usage-stats", *([] if head else ["--head"])]
        command += [f"--{name}={value}" for name, value in flags.items()]
        log = folder / "start.log"
        env = os.environ | _quiet_env(folder) | (_cache_env(folder) if local_caches else {})
        with log.open("wb") as file:
            child = child_process.running(command, env=env, stdout=file, stderr=subprocess.STDOUT)
            process = stack.enter_context(child)
        _wait_until_up(process, folder, log, is_over)
        yield RayNode(head or f"{address}:{flags['port']}", process, log)


def _quiet_env(folder: Path) -> dict[str, str]:
    # Even without usage statistics Ray asks the clouds' metadata addresses, unless this file is in
    # its home folder. Our own processes get the real home back.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "RAY_USAGE_STATS_ENABLED": "0",
        # It would kill our host actor, and with that every role of the node, not the large one.
        "RAY_memory_monitor_refresh_ms": "0",
        # It would start an interpreter for each CPU, and we need one.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # SGLang brings uvloop, whose children don't inherit blocked signals. Our roles must.
        "RAY_USE_UVLOOP": "0",
    }


def _cache_env(folder: Path) -> dict[str, str]:
    """Put compilers' caches on the local disk. Their locks break on a shared home folder."""
    names = (
        "SGLANG_CACHE_DIR",
        "TRITON_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "TORCH_EXTENSIONS_DIR",
        "CUDA_CACHE_PATH",
        "FLASHINFER_WORKSPACE_BASE",
        "TVM_FFI_CACHE_DIR",
    )
    return {name: os.environ.get(name, str(folder / "cache" / name.lower())) for name in names}


def _wait_until_up(
    process: "subprocess.Popen[bytes]", folder: Path, log: Path, is_over: Callable[[], bool]
) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not (folder / "ray_current_cluster").exists():  # the last thing that `ray start` does
        if is_over():
            raise RunError("The job ended before Ray had started.")
        if process.poll() is not None or time.monotonic() > deadline:
            ending = log.read_text(errors="replace")[-2000:]
            kind = RunError if process.poll() is None else _GaveUp
            raise kind(f"Ray did not start on {network.host_name()}:\n{ending}")
        time.sleep(0.1)
