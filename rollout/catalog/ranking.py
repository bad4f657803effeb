"""Searches a catalog's tools, skills and facts with the Ratel library."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ratel_ai
from ratel_ai import experimental

from offbeat.configs.text import encodable
from offbeat.rollout.catalog.background import LoopThread
from offbeat.rollout.catalog.embedding_files import EMBEDDING_FILES, fetch_embedding, pooling_of
from offbeat.rollout.catalog.entries import Fact, Skill, Tool

_QUERY_CHARS = 2000
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|_+")  # in camelCase and in snake_case
_REMEMBERED_QUERIES = 4096  # the episodes of a group ask the same


class Ranker:
    """An index for each kind of entry, searched by BM25, by embeddings or by both."""

    def __init__(
        self,
        tools: Sequence[Tool],
        skills: Sequence[Skill],
        facts: Sequence[Fact],
        ranking: str,
        embedding: str,
        background: LoopThread,
    ) -> None:
        os.environ.setdefault("RATEL_EXPERIMENTAL_SILENCE", "1")
        self._background, self._entries = background, {"skill": skills, "fact": facts}
        self._tools = {tool.name: tool for tool in tools}
        scratch = tempfile.TemporaryDirectory(prefix="offbeat-embedding-")
        options: dict[str, Any] = {"method": ranking}
        if ranking != "bm25":
            options["embedding"] = _unpadded(fetch_embedding(embedding), Path(scratch.name))
        self._indexes: dict[str, Any] = {}
        # Ratel indexes a name both whole and in words. The whole only blurs an embedding.
        spell = functools.partial(_WORD_BREAK.sub, " ") if ranking == "semantic" else str
        runnable, skill = ratel_ai.ExecutableTool, ratel_ai.Skill
        ranked_tools = [
            runnable(t.name, spell(t.name), t.description, t.parameters, execute=t.function)
            for t in tools
        ]
        ranked_skills = [skill(str(n), s.name, s.description) for n, s in enumerate(skills)]
        optional = ((n, fact) for n, fact in enumerate(facts) if not fact.always)
        ranked_facts = [experimental.Fact(str(n), fact.about, fact.text) for n, fact in optional]

        async def index(kind: str, make: Any, items: list[Any]) -> None:
            if items:
                self._indexes[kind] = make(**options)
                await self._indexes[kind].register(items)

        with scratch:  # Ratel holds the model once it has embedded something
            background.run(index("tool", ratel_ai.ToolCatalog, ranked_tools))
            background.run(index("skill", ratel_ai.SkillCatalog, ranked_skills))
            background.run(index("fact", experimental.FactCatalog, ranked_facts))
        self._search = functools.lru_cache(_REMEMBERED_QUERIES)(self._hits)

    def tools(self, query: str, count: int) -> list[Tool]:
        return [self._tools[name] for name in self._search("tool", _cut(query), count)]

    def others(self, kind: str, query: str, count: int) -> list[Any]:
        """The best matches among the entries of the kind `skill` or `fact`."""
        return [self._entries[kind][int(n)] for n in self._search(kind, _cut(query), count)]

    def _hits(self, kind: str, query: str, count: int) -> list[str]:
        if not (query and kind in self._indexes):
            return []
        hits = self._background.run(self._indexes[kind].search_async(query, count))
        return [getattr(hit, f"{kind}_id") for hit in hits]


def _cut(query: str) -> str:
    """Shortens a long query to its start and its end, where a request usually stands."""
    half = _QUERY_CHARS // 2
    text = query if len(query) <= _QUERY_CHARS else f"{query[:half]}\n{query[-half:]}"
    return encodable(text.strip())


def _unpadded(source: Path, folder: Path) -> dict[str, str]:
    """Copies the model with its tokenizer's padding off, which makes Ratel four times faster."""
    for name in EMBEDDING_FILES:
        if name == "tokenizer.json":
            tokenizer = json.loads((source / name).read_bytes()) | {"padding": None}
            (folder / name).write_text(json.dumps(tokenizer))
        else:
            (folder / name).symlink_to(source / name)
    return {"local": str(folder), "pooling": pooling_of(source)}
