"""The `launcher` section: where the processes start."""

from typing import Literal

from offbeat.configs.sections.base import Section, Text


class LauncherConfig(Section, frozen=True):
    kind: Literal["local", "ray"] = "local"
    """Set by the group."""
    address: Text | None = None
    """A Ray cluster to join: `auto`, or its head's `HOST:PORT`. Default: a new cluster."""
    interface: Text | None = None
    """The network interface to serve on, on every node. Default: loopback on one machine."""
