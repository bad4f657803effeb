"""The `harness` section: the tools and settings of the built-in agents."""

from typing import Any

from msgspec import field

from offbeat.configs.embedding import DEFAULT_EMBEDDING, Ranking
from offbeat.configs.sections.base import (
    Section,
    Text,
)


class HarnessConfig(Section, frozen=True):
    tools: Text | None = None
    """For `agent=react`: `FILE.py:NAME`, a function or a list of [catalog entries](catalog.md)."""
    catalog: Ranking = "none"
    """`bm25`, `semantic` or `hybrid` shows only the relevant ones."""
    embedding: Text = DEFAULT_EMBEDDING
    """For `semantic` and `hybrid`: a hub name or a folder."""
    command: Text | None = None
    """For `agent=command`: a shell command."""
    env_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the environment's class, or skyrl-gym's `env_config`."""

    @property
    def embeds(self) -> bool:
        return self.catalog in ("semantic", "hybrid")
