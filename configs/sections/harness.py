"""The `harness` section of the config."""

from typing import Any

from msgspec import field

from offbeat.configs.embedding import DEFAULT_EMBEDDING, Ranking
from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.base import Section, Text, changed


class HarnessConfig(Section, frozen=True):
    """The tools and settings of the built-in agents and of environments."""

    tools: Text | None = None
    """The tools of `agent=react`, as `FILE.py:NAME`: a function or a [catalog](catalog.md) list."""
    catalog: Ranking = "none"
    """Show the model only the relevant tools, as ranked by `bm25`, `semantic` or `hybrid`."""
    embedding: Text = DEFAULT_EMBEDDING
    """The embedding model of `semantic` and `hybrid` ranking, as a hub name or a folder."""
    command: Text | None = None
    """The shell command that `agent=command` runs."""
    env_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the environment's class, or skyrl-gym's `env_config`."""

    @property
    def embeds(self) -> bool:
        return self.catalog in ("semantic", "hybrid")

    def check(self) -> None:
        if self.catalog != "none" and not self.tools:
            raise ConfigError(
                "harness.catalog ranks harness.tools, which is unset. An agent of your own uses "
                "offbeat.Catalog."
            )
        if changed(self, "embedding") and not self.embeds:
            raise ConfigError("harness.embedding needs harness.catalog=semantic or hybrid.")
