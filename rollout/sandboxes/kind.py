"""What the pool needs of a way to make sandboxes."""

import abc
import importlib
from pathlib import Path
from typing import Any

from offbeat.configs.errors import ConfigError
from offbeat.configs.extras import install_command
from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.rollout.sandboxes.interface import Sandbox


class Kind(abc.ABC):
    advice: str  # what to try when no sandbox starts

    def __init__(self, config: SandboxConfig, gateway: Path | None) -> None:
        self.config = config
        self.gateway = gateway

    def choose(self, image: str | None) -> str:
        """The image for a task that names this one, or none."""
        if not (image := image or self.config.image):
            raise ConfigError(
                f"sandbox.kind={self.config.kind} needs an image, and a task has none. "
                "Set sandbox.image, or give every task its own."
            )
        return image

    @abc.abstractmethod
    async def create(self, image: str) -> Sandbox: ...

    async def open(self) -> None:  # noqa: B027
        """Checks all that it can without an image."""

    async def close(self) -> None: ...  # noqa: B027


def import_sdk(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(
            f"sandbox.kind={name} needs its SDK ({error}). Run: {install_command(name)}"
        ) from error
