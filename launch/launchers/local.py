"""The local launcher, which starts the roles as children of the controller."""

import contextlib
import socket
from collections.abc import AsyncIterator, Mapping
from typing import cast
from urllib.parse import urlsplit

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch.placement.devices import Placement, Ranks
from offbeat.runtime import network
from offbeat.runtime.host import Host, Node
from offbeat.runtime.machine import Machine, gpu_names, this_machine


class LocalCluster:
    """This one machine. Under torchrun, the `ranks` and the `listener` they call exist already."""

    def __init__(
        self,
        config: Config,
        token: str,
        listener: socket.socket | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.token, self.ranks, self._listener = token, ranks, listener
        self._interface = config.launcher.interface
        self.address = own_address(config, listener.getsockname()[0] if listener else None)

    def machines(self) -> list[Machine]:
        return [this_machine()]

    def listen(self) -> socket.socket:
        return self._listener or network.listen(self.address)

    @contextlib.asynccontextmanager
    async def reserve(self, placement: Placement) -> AsyncIterator[Mapping[int, Node]]:
        host = Host(self.address, self._interface, gpu_names(this_machine().gpus))
        async with contextlib.aclosing(host):
            yield {0: cast(Node, host)}


def own_address(config: Config, known: str | None = None) -> str:
    """The address to serve on, which is loopback unless other hosts must reach this one."""
    hosts = (urlsplit(url).hostname or "" for url in config.engine.urls)
    try:
        addresses = [known or network.LOOPBACK, *map(network.address_towards, hosts)]
    except OSError as error:
        raise ConfigError(f"A host of engine.urls can't be reached: {error}") from None
    outward = max(addresses, key=lambda address: not network.is_loopback(address))
    return network.address_on(config.launcher.interface, outward)
