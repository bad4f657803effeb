"""The `launcher` section of the config."""

from typing import Literal

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.base import MayChangeSection, Text


class LauncherConfig(MayChangeSection, frozen=True):
    """Where the run's processes start: on this machine, or on a Ray cluster."""

    kind: Literal["local", "ray"] = "local"
    """What starts the run's processes. `launcher=local` or `launcher=ray` sets it."""
    address: Text | None = None
    """The Ray cluster to join: `auto`, or its head's `HOST:PORT`. Default: a new cluster."""
    interface: Text | None = None
    """The network interface to serve on, on every node. Default: loopback on one machine."""

    def check(self) -> None:
        if self.address and self.kind != "ray":
            raise ConfigError("launcher.address is a Ray cluster's. Add launcher=ray.")
