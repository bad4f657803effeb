"""Start a Ray cluster over a Slurm job's nodes. Each runs one task, and the first is the head.

The tasks meet through a file that only the user can read. It is empty at first, then holds the
head's invitation, and at last says that the job is over.
"""

import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from offbeat.configs.errors import OffbeatError, RunError
from offbeat.configs.schema import Config
from offbeat.launch.launchers import ray_node
from offbeat.launch.launchers.local import own_address
from offbeat.runtime import network
from offbeat.runtime.child_process import STOP_SIGNALS
from offbeat.runtime.machine import Machine, this_machine, usable_cores

_OVER = b"over"
_POLL_S = 0.5
_INVITATION_TIMEOUT_S = 1800


class _Invitation(Struct):
    head: str
    token: str
    interface: str | None


def node_count() -> int:
    return int(os.environ.get("SLURM_NNODES", 1))


def is_head() -> bool:
    return os.environ.get("SLURM_PROCID", "0") == "0"


class SlurmHead:
    """The OwnCluster of the job's first task, which also runs the controller."""

    def __init__(self, meeting: Path, config: Config) -> None:
        self._meeting, self._config = meeting, config

    def start(self, stack: contextlib.ExitStack, token: str) -> str:
        interface = self._config.launcher.interface
        address = (
            _address(interface, _last_node()) if node_count() > 1 else own_address(self._config)
        )
        node = stack.enter_context(ray_node.running(address, _allocated(), local_caches=True))
        _post(self._meeting, msgspec.json.encode(_Invitation(node.head, token, interface)))
        stack.callback(end, self._meeting)
        return node.head

    def wait_for_nodes(self, joined: Callable[[], int]) -> None:
        deadline = time.monotonic() + self._config.run.timeout_s
        while joined() < node_count():
            if errors := _read(_beside(self._meeting, "errors")):
                raise RunError(errors.decode(errors="replace").partition("\0")[0])
            if time.monotonic() > deadline:
                raise RunError(
                    f"Only {joined()} of {node_count()} nodes joined within run.timeout_s. They "
                    f"must all see {self._meeting.parent}, and may need launcher.interface."
                )
            time.sleep(_POLL_S)
        _post(self._meeting, b"")  # nobody needs the token any more


def relay_stop(meeting: Path) -> None:
    """Turn the file by which the batch script asks for a stop into a signal to this process."""

    def watch() -> None:
        while not _beside(meeting, "stop").exists():
            time.sleep(_POLL_S)
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=watch, daemon=True).start()


def end(meeting: Path, exit_code: int | None = None) -> None:
    """Tell the other nodes that the job is over, and leave the exit code for the batch script."""
    with contextlib.suppress(OSError):  # the others also end when they lose the head
        if exit_code is not None:
            _beside(meeting, "code").write_text(str(exit_code))
        _post(meeting, _OVER)


def follow(meeting: Path) -> None:
    """Be a node of the cluster until the head says that it is over. Only the head reports."""
    for number in STOP_SIGNALS:  # a library's threads would still receive blocked ones
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # for Ray and the roles
    if os.environ.get("SLURM_LOCALID", "0") != "0":  # the job was given several tasks to a node
        return

    def is_over() -> bool:
        return _read(meeting) == _OVER

    try:
        if invitation := _await_invitation(meeting):
            ray_node.use_token(invitation.token)
            address = _address(invitation.interface, towards=invitation.head.rpartition(":")[0])
            with ray_node.running(address, _allocated(), invitation.head, True, is_over) as node:
                while not is_over() and node.process.poll() is None:
                    time.sleep(_POLL_S)
                if not is_over():
                    ending = _read(node.log)[-1000:].decode(errors="replace")
                    print(f"Ray has ended on {network.host_name()}:\n{ending}", file=sys.stderr)
    except (OffbeatError, OSError) as error:
        message = f"{network.host_name()} can't join the job: {error}"
        try:
            with _beside(meeting, "errors").open("a") as file:
                file.write(message + "\0")
        except OSError:
            print(message, file=sys.stderr)


def _await_invitation(meeting: Path) -> _Invitation | None:
    deadline = time.monotonic() + _INVITATION_TIMEOUT_S
    while (content := _read(meeting)) != _OVER and time.monotonic() < deadline:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(content, type=_Invitation)
        time.sleep(_POLL_S)
    return None


def _allocated() -> Machine:
    """The part of this node that Slurm has given to the job."""
    machine = this_machine()
    cores = min(usable_cores(), int(os.environ.get("SLURM_CPUS_ON_NODE", 1 << 30)))
    gpus = min(machine.gpus, int(os.environ.get("SLURM_GPUS_ON_NODE", machine.gpus)))
    if gpus > cores:
        print(
            f"warning: {network.host_name()} has {gpus} GPUs for this job, and only {cores} CPUs. "
            "Submit with --exclusive or --cpus-per-gpu.",
            file=sys.stderr,
        )
    return replace(machine, gpus=gpus, cores=cores)


def _last_node() -> str:
    """The last name in a list such as a[01-04,07],b[1-2]. A container has no scontrol to ask."""
    nodes = os.environ.get("SLURM_JOB_NODELIST", "")
    return re.sub(r"\[(?:[^\]]*[,-])?(\d+)\]", r"\1", nodes).rpartition(",")[2]


def _address(interface: str | None, towards: str) -> str:
    """What this node's name resolves to, unless that is a loopback alias in its /etc/hosts."""
    address = network.LOOPBACK
    for name in (socket.gethostname(), network.host_name()):
        with contextlib.suppress(OSError):
            found = socket.gethostbyname(name)
            address = found if network.is_loopback(address) else address
    if network.is_loopback(address) and towards:
        with contextlib.suppress(OSError):
            found = network.address_towards(towards)
            address = address if network.is_loopback(found) else found
    return network.address_on(interface, address)


def _beside(meeting: Path, kind: str) -> Path:
    return meeting.with_name(f"{meeting.name}.{kind}")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _post(meeting: Path, content: bytes) -> None:
    with open(meeting, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(content)
