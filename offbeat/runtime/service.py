"""The base of a process that serves remote calls from its start until the run ends."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct

from offbeat.runtime import network, rpc
from offbeat.runtime.http_client import new_session
from offbeat.runtime.process_setup import log_to_stderr, prepare_process
from offbeat.runtime.registry import Registry

T = TypeVar("T")

_TICKET = "OFFBEAT_TICKET"


class Ticket(Struct, frozen=True):
    """How a role reaches the controller. It travels in the environment, which others can't read."""

    controller_url: str
    token: str
    host: str = network.LOOPBACK  # the address to serve on
    key: str | None = None  # tells a replacement from the process that had its name before

    def to_env(self) -> dict[str, str]:
        return {_TICKET: msgspec.json.encode(self).decode()}


class Service:
    """An object whose `remote` methods other processes call."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.session = new_session()
        self.host = network.LOOPBACK

    @rpc.remote
    async def ping(self) -> None:
        pass


class ComputeService(Service):
    """A service that computes on one separate thread, so that it always answers pings."""

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self._thread = ThreadPoolExecutor(1)

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)


async def attend(service: Service, name: str, ticket: Ticket, host: str) -> bool:
    """Register with the controller, and serve until the run ends. True if it ended well."""
    log_to_stderr()
    service.host = host
    listener = network.listen(host)
    address = rpc.Address(name, network.host_name(), network.url_of(listener))
    await rpc.serve(service, listener, ticket.token)
    controller = rpc.Address("controller", "", ticket.controller_url)
    try:
        peer = rpc.Peer(service.session, controller, ticket.token)
        await peer.call(Registry.attend, ticket.key or name, address)
    except rpc.Unreachable:
        return False
    return True


def main(make_service: Callable[[str], Service]) -> None:
    """Run a service as this process, with the ticket that its environment holds."""
    prepare_process()
    ticket = msgspec.json.decode(os.environ.pop(_TICKET), type=Ticket)

    async def run() -> NoReturn:
        ended_well = await attend(make_service(ticket.token), sys.argv[1], ticket, ticket.host)
        os._exit(0 if ended_well else 1)  # a thread may be stuck in a collective

    asyncio.run(run())
