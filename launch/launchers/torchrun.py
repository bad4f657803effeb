"""The torchrun launcher. Its processes are the learner ranks, and rank 0 starts the controller."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

import msgspec
from msgspec import Struct

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.configs.sections.launcher import LauncherConfig
from offbeat.launch.launchers.local import LocalCluster
from offbeat.launch.placement.devices import Ranks
from offbeat.launch.roles.learner import MegatronLearner
from offbeat.runtime import cpu_tuning, network, rpc
from offbeat.runtime.child_process import STOP_SIGNALS, Child, describe_exit, python_module
from offbeat.runtime.registry import Registry
from offbeat.runtime.service import Ticket, attend

_HANDOVER = "OFFBEAT_TORCHRUN"
_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS")
_PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")
_BLAME_DELAY_S = 5
_DISMISS_TIMEOUT_S = 300


class _Handover(Struct):
    """What rank 0 passes to the controller, through the environment."""

    ranks: Ranks
    listener_fd: int
    token: str


def is_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def take_handover(config: Config) -> LocalCluster | None:
    """The cluster that rank 0 prepared for this controller, or None without torchrun."""
    if _HANDOVER not in os.environ:
        return None
    given = msgspec.json.decode(os.environ.pop(_HANDOVER), type=_Handover)
    if config.launcher != LauncherConfig():
        raise ConfigError(
            "Under torchrun, keys of launcher have no effect. Remove them, or start "
            "`offbeat train` without torchrun."
        )
    return LocalCluster(config, given.token, socket.socket(fileno=given.listener_fd), given.ranks)


def dismiss_ranks() -> None:
    """Let the ranks exit as after a finished run, when the controller has no work for them."""
    if _HANDOVER not in os.environ:
        return
    given = msgspec.json.decode(os.environ.pop(_HANDOVER), type=_Handover)

    async def dismiss() -> None:
        registry = Registry()
        server = await rpc.serve(registry, socket.socket(fileno=given.listener_fd), given.token)
        async with asyncio.timeout(_DISMISS_TIMEOUT_S):
            for rank in range(given.ranks.total):
                await registry.address_of(f"learner-{rank}")
        registry.finished.set()
        await server.cleanup()

    with contextlib.suppress(TimeoutError):
        asyncio.run(dismiss())


def run_rank(argv: list[str]) -> NoReturn:
    """Be one of torchrun's processes: serve as a learner rank until the run ends."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in STOP_SIGNALS:  # the controller acts on these, and needs every rank to save
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    cpu_tuning.before_torch()
    asyncio.run(_rank(argv))


def _exit_with_parent(parent: int) -> None:
    """End with torchrun. Its workers have sessions of their own, so would outlive its SIGKILL."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


async def _rank(argv: list[str]) -> NoReturn:
    rank = int(os.environ["RANK"])
    ranks = Ranks(int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    host = network.LOOPBACK if ranks.total == ranks.on_this_node else _outward_address()
    controller, ticket = await _start_controller(argv, ranks, host) if rank == 0 else (None, None)

    async def learn() -> bool:
        shared = await asyncio.to_thread(_share, ticket)
        return await attend(MegatronLearner(shared.token), f"learner-{rank}", shared, host)

    if controller is None:
        if await learn():
            os._exit(0)
        await asyncio.sleep(_BLAME_DELAY_S)  # torchrun reports the first exit: let it be the cause
        os._exit(1)

    def pass_on(number: int, frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            controller.process.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    terminal = os.fdopen(os.dup(2), "w")  # the learner sends its own output to its log
    learning = asyncio.create_task(learn())
    ending = asyncio.create_task(controller.process.wait())
    await asyncio.wait([learning, ending], return_when=asyncio.FIRST_COMPLETED)
    if learning.done():
        learning.result()
    code = await ending
    if code < 0:
        where = f"controller on {network.host_name()} (pid {controller.pid})"
        print(f"error: {where} {describe_exit(code)}.", file=terminal, flush=True)
    sys.stdout.flush()
    os._exit(code if code >= 0 else 1)


def _outward_address() -> str:
    # On the master's own node its name may resolve to loopback, which no other node can reach.
    master = os.environ["MASTER_ADDR"]
    address = network.address_towards(master)
    if address != network.LOOPBACK or master in (network.LOOPBACK, "localhost"):
        return address
    return socket.gethostbyname(socket.getfqdn())


async def _start_controller(argv: list[str], ranks: Ranks, host: str) -> tuple[Child, Ticket]:
    token = rpc.new_token()
    env = {
        k: v for k, v in os.environ.items() if k not in _VARIABLES and not k.startswith(_PREFIXES)
    }
    with network.listen(host) as listener:
        handover = _Handover(ranks, listener.fileno(), token)
        env[_HANDOVER] = msgspec.json.encode(handover).decode()
        command = [*python_module("offbeat"), *argv]
        child = await Child.start(command, env=env, pass_fds=[listener.fileno()])
        return child, Ticket(network.url_of(listener), token)


_stores: list[object] = []  # if rank 0 hosts torchrun's store, it must outlast the others' reads


def _share(ticket: Ticket | None) -> Ticket:
    """Pass rank 0's ticket to the other ranks, through torchrun's store."""
    from torch.distributed import rendezvous

    store, _, _ = next(rendezvous("env://"))
    _stores.append(store)
    key = f"offbeat/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    if ticket:
        store.set(key, msgspec.json.encode(ticket).decode())
    return msgspec.json.decode(store.get(key), type=Ticket)
