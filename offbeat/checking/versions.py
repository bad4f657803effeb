"""Checks of the installed packages. They only warn, since the job may run in a container."""

import importlib.metadata
import importlib.util
import shutil
from collections.abc import Iterator

from packaging.requirements import Requirement

from offbeat.checking.notes import Note, warning
from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch.backends.transformer_engine import check_transformer_engine
from offbeat.rollout.engines.sglang_server.interpreter import check_sglang_version
from offbeat.rollout.user_code.named_code import reward_names

_SHOWN = ("torch", "megatron-core", "transformers", "ray")
_IN_A_SANDBOX = {"bash", "command", "humaneval", "mbpp", "harbor"}


def version_notes(config: Config, needs_cuda: bool) -> Iterator[Note]:
    found = {}
    for needed in map(Requirement, importlib.metadata.requires("offbeat") or []):
        if needed.marker:  # of an extra
            continue
        version = found[needed.name] = _version(needed.name)
        if not (version and needed.specifier.contains(version, prereleases=True)):
            has = f"{needed.name} {version}" if version else "none"
            yield warning("versions", f"offbeat needs {needed}, and this environment has {has}.")
    yield Note("versions", ", ".join(f"{name} {found.get(name)}" for name in _SHOWN))
    if needs_cuda and "+cpu" in (found.get("torch") or ""):
        yield warning("versions", "This torch is built for CPUs. Run the job in a GPU environment.")
    engine = config.engine
    try:
        check_transformer_engine(config.train, "cuda")
    except ConfigError as error:
        yield warning("versions", str(error))
    if engine.kind == "sglang" and config.is_online and not engine.urls:
        try:
            check_sglang_version(engine)
        except ConfigError as error:
            if engine.python:
                raise
            yield warning("versions", str(error))
    needs_sandbox = _IN_A_SANDBOX & {config.agent, *reward_names(config)}
    if needs_sandbox and config.sandbox.kind == "local" and not shutil.which("bwrap"):
        yield warning("versions", "The job's sandbox needs bubblewrap, which is not on the PATH.")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
