"""Asynchronous reinforcement learning for language models, on Megatron and SGLang.

The public API is what this module exports. Subpackages are internal.
"""

from offbeat.configs.errors import ConfigError, DataError, OffbeatError, RunError

__version__ = "0.1.0"
__all__ = ["ConfigError", "DataError", "OffbeatError", "RunError", "__version__"]
