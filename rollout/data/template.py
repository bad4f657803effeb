"""Fills `data.prompt_template`, and leaves alone the braces that are no fields, such as LaTeX's."""

import re
from collections.abc import Callable

# A LaTeX command with its arguments, or a {field}. In `\\nQ{x}` the `\\n` is a failed newline.
_PART = re.compile(r"\\(?!n[A-Z{])[A-Za-z]+(?:\{[^{}]*\})+|\{(?P<name>[^{}]+)\}")


def field_names(template: str) -> list[str]:
    return [match["name"] for match in _PART.finditer(template) if match["name"]]


def fill(template: str, value_of: Callable[[str], str | None]) -> str:
    """Replaces each {field} by its value. A field whose value is None stays as it is."""

    def filled(match: re.Match[str]) -> str:
        value = value_of(match["name"]) if match["name"] else None
        return match[0] if value is None else value

    return _PART.sub(filled, template)
