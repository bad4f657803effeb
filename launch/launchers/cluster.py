"""What a launcher offers the controller: machines to plan with, and hosts to start processes on."""

import socket
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from offbeat.configs.errors import RunError
from offbeat.launch.placement.devices import Placement, Ranks
from offbeat.runtime.host import Node
from offbeat.runtime.machine import Machine


class TooFewNodes(RunError):
    """The run lost a node, and can't restart on the others."""


class Cluster(Protocol):
    """The interface of a launcher."""

    token: str
    address: str  # at which the roles and engines reach this machine
    ranks: Ranks | None  # set if the learner's processes exist already

    def machines(self) -> list[Machine]:
        """The machines, with what is free on them now. The first call may start the cluster."""

    def listen(self) -> socket.socket:
        """The socket at which roles find the controller."""

    def reserve(self, placement: Placement) -> AbstractAsyncContextManager[Mapping[int, Node]]:
        """Reserve a placement's nodes, by their indices. Leaving ends all that runs on them."""
