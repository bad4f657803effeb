"""The `serve` section: the Tinker-compatible server."""

from typing import Annotated

from msgspec import Meta

from offbeat.configs.sections.base import Count, Section, Text


class ServeConfig(Section, frozen=True):
    host: Text = "127.0.0.1"
    """The address to listen on. `0.0.0.0` is every interface."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    """With 0, a free one."""
    model_name: Text | None = None
    """The `base_model` that clients ask for. They load its tokenizer, so for a local folder give
    the hub name. Default: `model.path`."""
    max_rank: Annotated[int, Meta(ge=1, le=4096)] = 64
    """The highest rank of an adapter. SGLang sets memory aside for it."""
    max_models: Annotated[int, Meta(ge=1, le=4096)] = 16
    """Adapters in training at once."""
    max_snapshots: Count = 32
    """Unnamed samplers that a session keeps: those that it used last."""
    session_timeout_s: Annotated[float, Meta(ge=1, le=1e7)] = 300.0
    """A silent session ends after this. The SDK sends a heartbeat every 10 s."""
