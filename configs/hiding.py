"""Keeps values that came from `${oc.env:NAME}` out of logs, messages and stored text.

Each value is shown as its reference. The table of hidden values is itself in the environment, so
that a run's other processes inherit it.
"""

import functools
import json
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, TextIO
from urllib.parse import quote

VARIABLE = "OFFBEAT_HIDDEN"
# A shorter value, such as 1 or "no", can't be told from the text around it.
_SHORTEST, _SHORTEST_INSIDE_A_WORD = 4, 8


def table() -> dict[str, str]:
    """The reference that stands for each hidden text."""
    return json.loads(os.environ.get(VARIABLE) or "{}")


def hide(references: Mapping[str, str]) -> None:
    """Sets the table of hidden texts, for this process and those that it starts."""
    os.environ.pop(VARIABLE, None)
    if known := {text: name for text, name in references.items() if len(text) >= _SHORTEST}:
        os.environ[VARIABLE] = json.dumps(known)
        filter_stream("stderr")


def inherited() -> dict[str, str]:
    """The environment variables that pass the table to a process on another node."""
    return {VARIABLE: os.environ[VARIABLE]} if VARIABLE in os.environ else {}


def hidden(text: str) -> str:
    """The text with each hidden value replaced by its reference."""
    if not (encoded := os.environ.get(VARIABLE)):
        return text
    pattern, spellings = _compiled(encoded)
    return pattern.sub(lambda match: spellings.get(match[0], match[0]), text)


def hidden_in(value: Any) -> Any:
    """Applies `hidden` to each text in nested lists and mappings."""
    if isinstance(value, dict):
        return {hidden_in(key): hidden_in(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(hidden_in, value)]
    return hidden(value) if isinstance(value, str) else value


def revealed(text: str) -> str:
    """The text with the variables' values put back, for a file that the run reads back."""
    return re.sub(r"\$\{oc\.env:(\w+)\}", lambda match: os.environ.get(match[1], match[0]), text)


def split_unfinished(text: str) -> tuple[str, str]:
    """Splits a stream's text before an ending that may turn out to be a hidden value."""
    if not (encoded := os.environ.get(VARIABLE)):
        return text, ""
    pattern, spellings = _compiled(encoded)
    for at in range(max(0, len(text) - max(map(len, spellings), default=0)), len(text)):
        ending = text[at:]
        if any(spelling.startswith(ending) for spelling in spellings):
            around = (m.start() for m in pattern.finditer(text) if m.start() < at < m.end())
            cut = next(around, at)
            return text[:cut], text[cut:]
    return text, ""


def filter_stream(name: str) -> None:
    """Hides the values in what is written to sys.stdout or sys.stderr, such as tracebacks."""
    if VARIABLE in os.environ and not isinstance(stream := getattr(sys, name), _Filtered):
        setattr(sys, name, _Filtered(stream))


class _Filtered:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(hidden(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@functools.lru_cache(1)
def _compiled(encoded: str) -> tuple[re.Pattern[str], dict[str, str]]:
    """A pattern for each value as Python, JSON or a URL would spell it, the longest first."""
    spellings = {}
    for text, reference in json.loads(encoded).items():
        in_url = quote(text, safe="", errors="replace")
        for spelling in (text, repr(text)[1:-1], json.dumps(text)[1:-1], in_url):
            spellings[spelling] = reference
    options = [r"\$\{oc\.env:\w+\}"]  # left as it is, so that text can be filtered twice
    for spelling in sorted(spellings, key=len, reverse=True):
        form = "{}" if len(spelling) >= _SHORTEST_INSIDE_A_WORD else r"(?<![^\W_]){}(?![^\W_])"
        options.append(form.format(re.escape(spelling)))
    return re.compile("|".join(options)), spellings
