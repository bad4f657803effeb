"""Reads one `key=value` of the command line.

Hydra's grammar rejects or mangles ordinary paths and prose, so it reads only the values that
aren't text.
"""

import contextlib
import json
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from offbeat.configs import keys
from offbeat.configs.errors import ConfigError

# An item of a list or mapping ends at a comma outside quotes, inner lists and inner mappings.
_QUOTED = r"""(?<![^\s:,])(?:"[^"]*"|'[^']*'|\[[^\]]*\]|\{[^{}]*\})"""
_REFERENCE = r"\$\{[^{}]*\}"  # such as ${oc.env:NAME,default}
_ITEM = re.compile(rf"(?:{_QUOTED}|{_REFERENCE}|[^,])+")


def read_override(override: str) -> list[tuple[str, Any]]:
    """The keys and values that an override sets: one pair, or several for `section={...}`."""
    key, equals, text = override.lstrip("+").partition("=")
    if not equals:
        hint = " Pass a file with --config FILE." if key.endswith((".yaml", ".yml")) else ""
        raise ConfigError(f"{override!r} is not of the form key=value.{hint}")
    if key in keys.GROUPS:
        return [(key, text)]
    if keys.is_section(key):
        if not _enclosed(text, "{}"):
            raise keys.not_a_value(key)
        inner = (f"{key}.{name}={value}" for name, value in _pairs(text))
        return [pair for item in inner for pair in read_override(item)]
    keys.check_key(key)
    if text == "null":
        return [(key, None)]
    return [(key, _text_value(key, text) if keys.holds_text(key) else other_value(text))]


def _enclosed(text: str, brackets: str) -> bool:
    return len(text) > 1 and text[0] + text[-1] == brackets


def items(text: str) -> list[str]:
    """The comma-separated items of a text in brackets or braces."""
    return [item.strip() for item in _ITEM.findall(text[1:-1]) if item.strip()]


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = [item.partition(":") for item in items(text)]
    return [(unquoted(name.strip()), value.strip()) for name, _, value in pairs]


def unquoted(text: str) -> str:
    """The text without the quotes that the user may have put around it for Hydra."""
    is_quoted = (_enclosed(text, "''") or _enclosed(text, '""')) and text[0] not in text[1:-1]
    return text[1:-1] if is_quoted else text


def _text_value(key: str, text: str) -> Any:
    if key in keys.NAMED_TEXTS and _enclosed(text, "{}"):
        return {name: _text_value(f"{key}.{name}", value) for name, value in _pairs(text)}
    if keys.holds_list(key) and _enclosed(text, "[]"):
        return [unquoted(item) for item in items(text)]
    return unquoted(text)


def other_value(text: str) -> Any:
    """Reads the value of a key that doesn't hold text, as JSON or in Hydra's grammar."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        parsed = OverridesParser.create().parse_override(f"value={text}")
    except (HydraException, RecursionError, ValueError):
        return text  # the schema's check says what the key takes
    return text if parsed.is_sweep_override() else parsed.value()
