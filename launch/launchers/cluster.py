"""What a launcher offers the controller: machines to plan with, and hosts to start processes on."""

import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from offbeat.configs.errors import RunError
from offbeat.launch.placement.devices import Machine, Placement, Ranks
from offbeat.runtime.host import HostInfo


class HostGone(RunError):
    pass


class TooFewNodes(RunError):
    """The run lost a node, and can't restart on the others."""


class Node(Protocol):
    """A `Host`, here or on another machine. Any call may raise HostGone."""

    info: HostInfo
    reserve_port: Callable[[], Awaitable[int]]
    spawn: Callable[[list[str], dict[str, str], str], Awaitable[int]]
    wait: Callable[[int], Awaitable[int]]
    kill: Callable[[int], Awaitable[None]]


class Cluster(Protocol):
    token: str
    address: str  # at which the roles and engines reach this machine
    ranks: Ranks | None  # set if the learner's processes exist already

    def machines(self) -> list[Machine]:
        """What is free now. The first call may have to start the cluster."""

    def listen(self) -> socket.socket:
        """The socket at which roles find the controller."""

    def reserve(self, placement: Placement) -> AbstractAsyncContextManager[Mapping[int, Node]]:
        """The nodes of a placement on the latest machines. Leaving ends all that runs on them."""
