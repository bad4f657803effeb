"""Loads a catalog's entries: checks them, starts their MCP servers and builds the indexes."""

import contextlib
from collections.abc import Iterable
from typing import Any

from offbeat.configs.errors import ConfigError
from offbeat.configs.extras import require
from offbeat.rollout.catalog.background import LoopThread
from offbeat.rollout.catalog.entries import Fact, MCPServer, Skill, Tool
from offbeat.rollout.catalog.functions import as_tool

MAX_ENTRIES = 100_000


class Contents:
    """A loaded catalog. `ranker` is None if everything is shown from the start."""

    def __init__(self, entries: Iterable[Any], ranking: str, embedding: str) -> None:
        self.tools: dict[str, Tool] = {}
        self.skills: list[Skill] = []
        self.facts: list[Fact] = []
        self.ranker = None
        self.background = LoopThread()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.background.close)
            for entry in entries:
                self._add(entry)
                if len(self.tools) + len(self.skills) + len(self.facts) > MAX_ENTRIES:
                    raise ConfigError(f"A catalog may have {MAX_ENTRIES:,} entries.")
            for skill in self.skills:
                self.tools_of(skill)
            if ranking != "none":
                require("ratel-ai", f"Ranking by {ranking}")
                from offbeat.rollout.catalog.ranking import Ranker

                ranked = [*self.tools.values()], self.skills, self.facts
                self.ranker = Ranker(*ranked, ranking, embedding, self.background)
            on_failure.pop_all()

    def tools_of(self, skill: Skill) -> list[Tool]:
        names = [getattr(tool, "__name__", getattr(tool, "name", tool)) for tool in skill.tools]
        for name in names:
            if name not in self.tools:
                raise ConfigError(f"The skill {skill.name} names {name}, which is no tool here.")
        return [self.tools[str(name)] for name in names]

    def _add(self, entry: Any) -> None:
        if isinstance(entry, Skill):
            self.skills.append(entry)
        elif isinstance(entry, Fact):
            self.facts.append(entry)
        elif isinstance(entry, Tool):
            if self.tools.setdefault(entry.name, entry) is not entry:
                raise ConfigError(f"Two tools are named {entry.name}.")
        elif isinstance(entry, MCPServer):
            require("mcp", f"MCPServer {entry.name}")
            from offbeat.rollout.catalog.mcp_tools import Connection

            for tool in Connection(entry, self.background).tools():
                self._add(tool)
        elif callable(entry):
            self._add(as_tool(entry))
        else:
            raise ConfigError(f"{entry!r:.100} is no function, Tool, MCPServer, Skill or Fact.")
