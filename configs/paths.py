"""Resolves the paths that users give, and explains why the hub did not supply a missing one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from offbeat.configs.errors import ConfigError


def user_path(path: str | Path) -> Path:
    """A path as the user means it. Unlike Path.expanduser, this lets `~typo` stay a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextlib.contextmanager
def asking_hub(what: str) -> Iterator[None]:
    """Turns a failed download of `what`, which was not found as a folder, into a ConfigError."""
    try:
        yield
    except Exception as error:  # the library raises many unrelated types
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"{what} is not a folder, and the hub did not give it: {reason}" + offline_hint()
        ) from None


def offline_hint() -> str:
    """The advice to add to an error about a hub model or data set, if the hub is turned off."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE"):
        return ""
    return (
        "\nThe hub is off here. Run `offbeat check --fetch` with the same overrides on a node "
        "that has internet, or set HF_HUB_OFFLINE=0."
    )
