"""The Python interpreter that runs SGLang, which may be another than our own."""

import shutil
import sys
from pathlib import Path

from offbeat.configs.errors import ConfigError
from offbeat.configs.paths import user_path
from offbeat.configs.sections.engine import EngineConfig
from offbeat.runtime.machine import probe

_SGLANG_PROBE = (
    "import json, importlib.util as u, importlib.metadata as m; "
    "print(json.dumps(u.find_spec('sglang') and m.version('sglang')))"
)


def sglang_python(engine: EngineConfig) -> str:
    # Links stay unresolved: a virtual environment's interpreter is one.
    return str(user_path(engine.python)) if engine.python else sys.executable


def check_sglang_version(engine: EngineConfig) -> None:
    python = sglang_python(engine)
    if shutil.which(python) is None:
        raise ConfigError(f"engine.python={python} is not a program. Give ENVIRONMENT/bin/python.")
    version = probe(python, _SGLANG_PROBE)
    if version is None:
        installer = Path(__file__).with_name("install_cpu.sh")
        raise ConfigError(
            f"{python} has no SGLang. For GPUs, run `pip install '.[sglang]'` in offbeat's source "
            f"folder. For a CPU, run `bash {installer} DIR` and add engine.python=DIR/bin/python."
        )
    if version.startswith("0."):
        raise ConfigError(f"{python} has SGLang {version}, and offbeat needs 1.0.1.")
