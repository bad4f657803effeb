"""Refuse settings that need Transformer Engine where it can't run.

The GPU benchmark calls this where aiohttp and psutil may be absent, so it imports only the config.
"""

import importlib.util
import sys

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.train import TrainConfig, needs_transformer_engine


def check_transformer_engine(train: TrainConfig, device: str) -> None:
    if not (setting := needs_transformer_engine(train)):
        return
    if device != "cuda":
        raise ConfigError(f"{setting} needs GPUs, and the job has none. Unset it.")
    if importlib.util.find_spec("transformer_engine") is None:
        raise ConfigError(
            f"{setting} needs Transformer Engine, which {sys.executable} lacks. Unset it, or run "
            "`bash requirements/install_gpu.sh DIR` in offbeat's source folder."
        )
