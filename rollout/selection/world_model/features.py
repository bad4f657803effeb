"""Turns the text of a state or an action into weighted features, the world model's input."""

import itertools
import math
import re
from collections import Counter, defaultdict

MAX_CHARS = 8000  # of a longer text, the middle is not read
_MOST_STARTS = 8  # in a role
_TOKEN = re.compile(r"\d{1,20}(?:\.\d{1,20})?|[^\W\d]\w{0,40}|[^\w\s]")
_FIELD = re.compile(r"([^:]{1,60}): ")

Feature = tuple[str, str]  # its kind and its name. The model learns how much each kind matters
Features = dict[Feature, float]
Role = tuple[str, ...]  # of a word: how the lines that have it start


def of_text(text: str) -> Features:
    """A text's features: its lines, their words and word pairs, and the rough size of numbers.

    Each line has the same weight. The features of a line `name: value` get kinds for that name.
    """
    found: Features = defaultdict(float)
    lines = _lines(text)
    for line in lines:
        field = _FIELD.match(line)
        name, words = (field[1], _TOKEN.findall(line, field.end())) if field else ("", _words(line))
        kinds = {
            "line": [" ".join(words)[:400]],
            "words": [*words, *map(" ".join, itertools.pairwise(words))],
            "sizes": [size for word in words[:1] if len(words) < 4 for size in _sizes(word)],
        }
        for kind, parts in kinds.items():
            for part, count in Counter(parts).items():
                found[f"{name}/{kind}", part] += math.sqrt(count / len(parts) / len(lines))
    return found


def of_state(text: str) -> Features:
    """A state's text features, and which lines share a word, as when a goal names a control."""
    shared = Counter(role for role in _roles(text).values() if len(role) > 1)
    return of_text(text) | _weighted("roles", shared)


def of_action(state: str, action: str) -> Features:
    """An action's text features, and which of the state's lines have its words, even new ones."""
    words = {word for line in _lines(action) for word in _words(line)}
    named = (role for word, role in _roles(state).items() if word in words)
    return of_text(action) | _weighted("roles", Counter(named))


def _roles(text: str) -> dict[str, Role]:
    starts: dict[str, set[str]] = defaultdict(set)
    for line in _lines(text):
        start = line.split(maxsplit=1)[0][:40]
        for word in filter(str.isalpha, _words(line)):
            if len(starts[word]) < _MOST_STARTS:
                starts[word].add(start)
    return {word: tuple(sorted(found)) for word, found in starts.items()}


def _weighted(kind: str, roles: Counter[Role]) -> Features:
    total = roles.total()
    return {(kind, " ".join(role)): math.sqrt(count / total) for role, count in roles.items()}


def _lines(text: str) -> list[str]:
    if len(text) > MAX_CHARS:
        text = f"{text[: MAX_CHARS // 2]}\n{text[-MAX_CHARS // 2 :]}"
    return [line for line in text.splitlines() if line.strip()]


def _words(line: str) -> list[str]:
    return _TOKEN.findall(line)


def _sizes(word: str) -> list[str]:
    """A number's bins on a log scale. They overlap, so that near numbers share some."""
    if not (word[0].isdecimal() and (number := float(word))):
        return []
    low = math.floor(6 * math.log2(number))
    return [*map(str, range(low, low + 4))]
