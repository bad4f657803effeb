"""Writes the manual's rows for config keys: python -m offbeat.configs.reference PAGE...

A row's meaning is the text below the key in its section, which may end with "Default: ..." where
the run works the value out. Each row is rewritten where it stands. A new key gets a row below its
neighbour in the schema, and a removed key loses its row.
"""

import ast
import functools
import inspect
import itertools
import operator
import re
import sys
from pathlib import Path
from typing import Any

from offbeat.configs.keys import KEY_TYPES, may_change_on_resume
from offbeat.configs.schema import Config

_ROW = re.compile(r"^\| `([\w.]+)` \|.*\n", re.M)
_RESUME_COLUMN = "| On resume |"  # a page without this column gets a sentence in the meaning


def filled(pages: list[str]) -> list[str]:
    """The pages with one current row for each config key."""
    listed = [key for key in _ROW.findall("".join(pages)) if key in KEY_TYPES]
    for key in [key for key in KEY_TYPES if key not in listed]:
        neighbour = re.compile(rf"^\| `{re.escape(_nearest(key, listed))}` \|.*\n", re.M)
        pages = [neighbour.sub(rf"\g<0>| `{key}` |\n", page) for page in pages]
        listed.append(key)
    return [_ROW.sub(_rewritten, page) for page in pages]


def _nearest(key: str, listed: list[str]) -> str:
    """The listed key whose row a new key's follows. The keys of `method` have their own page."""
    place, is_method = [*KEY_TYPES].index, key.startswith("method.")
    siblings = [other for other in listed if other.rpartition(".")[0] == key.rpartition(".")[0]]
    on_page = [other for other in listed if other.startswith("method.") == is_method]
    earlier = [other for other in siblings or on_page if place(other) < place(key)]
    return max(earlier, key=place) if earlier else (siblings or on_page)[0]


def _rewritten(row: re.Match[str]) -> str:
    if (key := row[1]) not in KEY_TYPES:
        return "" if "." in key else row[0]  # a removed key, or a row of some other table
    parent, _, name = key.rpartition(".")
    section = operator.attrgetter(parent)(Config()) if parent else Config()
    kind: type = type(section)
    meaning, _, default = _descriptions(kind)[name].partition(" Default: ")
    default = default.removesuffix(".") or _shown(getattr(section, name))
    meaning = meaning.removesuffix(".")
    if _RESUME_COLUMN in row.string:
        meaning += " | may change" if may_change_on_resume(key) else " | fixed"
    elif may_change_on_resume(key):
        meaning += ". It may change on resume"
    return f"| `{key}` | {default} | {meaning} |\n"


@functools.cache
def _descriptions(section: type) -> dict[str, str]:
    """The text below each field of a section. Python drops it, so it is read from the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _shown(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int() | float():
            return f"{value:g}".replace("e-0", "e-")
        case str():
            return f"`{value}`"
        case [_, *_]:
            return f"`[{','.join(map(_shown, value))}]`"
    return "none"


if __name__ == "__main__":
    paths = [*map(Path, sys.argv[1:])]
    for path, page in zip(paths, filled([path.read_text() for path in paths]), strict=True):
        path.write_text(page)
