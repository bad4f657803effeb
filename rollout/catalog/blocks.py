"""The `<catalog>` block: the entries that are disclosed at the end of a message."""

_OPEN, _CLOSE = "<catalog>\n", "\n</catalog>"


def block(lines: list[str]) -> str:
    return "\n\n" + _OPEN + "\n".join(lines) + _CLOSE


def split(text: str) -> tuple[str, str]:
    """Splits a message's text into what was said and the blocks at its end."""
    start = text.find(_OPEN) if text.endswith(_CLOSE) else -1
    return (text, "") if start < 0 else (text[:start].removesuffix("\n\n"), text[start:])
