"""A catalog's ranking options. They are outside the schema, which `import offbeat` doesn't load."""

from typing import Literal

DEFAULT_EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
Ranking = Literal["none", "bm25", "semantic", "hybrid"]
