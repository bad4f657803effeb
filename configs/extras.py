"""Checks that an optional package is installed, and says how to install it."""

import importlib.metadata
import importlib.util
import shlex

from offbeat.configs.errors import ConfigError


def require(package: str, for_what: str, module: str | None = None) -> None:
    if not importlib.util.find_spec(module or package.replace("-", "_")):
        raise ConfigError(f"{for_what} needs {package}. Run: {install_command(package)}")


def install_command(package: str) -> str:
    """The pip command that installs a package, in the versions that pyproject.toml allows."""
    try:
        declared = importlib.metadata.requires("offbeat") or []
    except importlib.metadata.PackageNotFoundError:  # it runs from a checkout
        declared = []
    pins = (line.partition(";")[0].strip() for line in declared)
    pinned = (pin for pin in pins if pin.startswith(tuple(package + sign for sign in "<>=")))
    return f"pip install {shlex.quote(next(pinned, package))}"
