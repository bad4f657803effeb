"""How a catalog may rank tools. It is apart from the schema, which `import offbeat` skips."""

from typing import Literal

DEFAULT_EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
Ranking = Literal["none", "bm25", "semantic", "hybrid"]
