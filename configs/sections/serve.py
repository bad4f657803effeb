"""The `serve` section of the config."""

from typing import Annotated

from msgspec import Meta

from offbeat.configs.sections.base import Count, Section, Text


class ServeConfig(Section, frozen=True):
    """The address and limits of `offbeat serve`, the server for the Tinker API."""

    host: Text = "127.0.0.1"
    """The address to listen on. `0.0.0.0` is every interface."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    """The port to listen on. 0 picks a free one."""
    model_name: Text | None = None
    """The `base_model` that clients ask for. They load its tokenizer, so for a local folder give
    the hub name. Default: `model.path`."""
    max_rank: Annotated[int, Meta(ge=1, le=4096)] = 64
    """The highest LoRA rank that a client may ask for. SGLang sets memory aside for it."""
    max_models: Annotated[int, Meta(ge=1, le=4096)] = 16
    """The most adapters that may be in training at the same time."""
    max_snapshots: Count = 32
    """The number of unnamed samplers that a session keeps. Those that it used last stay."""
    session_timeout_s: Annotated[float, Meta(ge=1, le=1e7)] = 300.0
    """A session ends after this long without a request. The SDK sends a heartbeat every 10 s."""
