import os
from pathlib import Path


def user_path(path: str | Path) -> Path:
    """A path as the user means it. Unlike Path.expanduser, this lets `~typo` stay a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def offline_hint() -> str:
    """What to add to the error about a hub model or data set."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE"):
        return ""
    return (
        "\nThe hub is off here. Run `offbeat check --fetch` with the same overrides on a node "
        "that has internet, or set HF_HUB_OFFLINE=0."
    )
