"""Picks out the text of a chat that a router scores."""

from collections.abc import Iterable, Mapping
from typing import Any

from offbeat.configs.text import encodable
from offbeat.rollout.catalog.blocks import split


def prompt_of(messages: Iterable[Any]) -> str:
    """Return the user's last message, so that the tool calls after it stay with one model."""
    asked = [m for m in messages if isinstance(m, Mapping) and m.get("role") == "user"]
    content = asked[-1].get("content") if asked else ""
    if isinstance(content, list):
        content = "\n".join(
            part["text"]
            for part in content
            if isinstance(part, Mapping) and isinstance(part.get("text"), str)
        )
    said = split(content)[0] if isinstance(content, str) else ""  # without a catalog's part
    return encodable(said.strip())
