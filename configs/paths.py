import os
from pathlib import Path


def user_path(path: str | Path) -> Path:
    """A path as the user means it. Unlike Path.expanduser, this lets `~typo` stay a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
