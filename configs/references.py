"""Config values that refer to the environment, as `${oc.env:NAME}` does.

A Config holds the values. This module remembers what was typed for each such key, so that files
and messages can hold that in its place.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from offbeat.configs import hiding, keys
from offbeat.configs.errors import ConfigError
from offbeat.configs.overrides import other_value

_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?([^\s,'"${}]*)""")
_OTHER_KEY = re.compile(r"\$\{\s*\.*([\w.\[\]-]+)\s*\}")


@dataclass(frozen=True)
class Reference:
    """What the user typed for a key that reads the environment, and the value that it gave."""

    typed: Any  # text, or a list or mapping with such text in it
    value: Any  # as JSON would hold it


_of_this_job: dict[str, Reference] = {}


def read_environment(tree: DictConfig) -> dict[str, Reference]:
    """Resolves the keys that refer to the environment, and hides their values from here on."""
    found = {}
    for key, typed in _find(tree).items():
        value = OmegaConf.select(tree, key, throw_on_missing=True)
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
        found[key] = read(key, typed, value)
    _of_this_job.clear()
    _of_this_job.update(found)
    hiding.hide(texts_to_hide(found))
    for key, reference in found.items():  # so that other keys and defaults see a number as one
        if isinstance(reference.value, int | float):
            OmegaConf.update(tree, key, reference.value)
    return found


def _find(tree: DictConfig) -> dict[str, Any]:
    """What was typed for each key that reads the environment, also by way of another key."""
    unresolved: Any = OmegaConf.to_container(tree, resolve=False)
    typed = {key: value for key, value in dotted(unresolved).items() if key not in keys.PROSE}
    found = {key: value for key, value in typed.items() if _VARIABLE.search(str(value))}

    def refers_to_found(value: Any) -> bool:
        paths = [path.replace("[", ".") for path in _OTHER_KEY.findall(str(value))]
        # A relative path lacks the key's first parts, and a path into a mapping has more.
        return any(
            f".{p}." in f".{key}." or f"{p}.".startswith(f"{key}.") for p in paths for key in found
        )

    while more := {k: v for k, v in typed.items() if k not in found and refers_to_found(v)}:
        found |= more
    return found


def read(key: str, typed: Any, resolved: Any) -> Reference:
    """Checks what a reference gave. Variables hold text, so a number is read as an override is."""
    if isinstance(resolved, str) and not keys.holds_text(key):
        resolved = other_value(resolved)
    checked = keys.check_value(key, resolved, shown=typed)
    return Reference(typed, msgspec.json.decode(msgspec.json.encode(checked)))


def restored(values: Mapping[str, Any]) -> dict[str, Any]:
    """The typed references of those dotted keys whose values came from the environment."""
    found = {}
    for key, reference in _of_this_job.items():
        value = values.get(key)
        if key in values and value == reference.value:
            found[key] = reference.typed
        elif isinstance(value, str) and isinstance(reference.value, str) and reference.value:
            # A command may have made a path absolute, or put a folder inside it.
            before, part, after = value.rpartition(reference.value.rstrip("/"))
            if part:
                found[key] = before + reference.typed + after
    # A command may also have copied a value to another key.
    paths = {key: hiding.hidden_in(value) for key, value in values.items() if key in keys.PATHS}
    return {key: shown for key, shown in paths.items() if shown != values[key]} | found


def with_numbers(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Resolves a stored config's references, except in text. A key that fails is left out."""
    plain = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if keys.is_section(key) and isinstance(value, Mapping):
            plain[name] = with_numbers(value, f"{key}.")
        elif key not in keys.KEY_TYPES or "${" not in str(value):
            plain[name] = value
        else:
            with contextlib.suppress(OmegaConfBaseException, ConfigError):
                if not keys.holds_text(key):
                    value = read(key, value, OmegaConf.create([value])[0]).value
                plain[name] = keys.check_value(key, value)
    return plain


def texts_to_hide(found: Mapping[str, Reference]) -> dict[str, str]:
    """Each variable's value, and the parts of it that a message may quote alone."""
    table: dict[str, str] = {}
    for reference in found.values():
        texts = [*_texts(reference.value)]
        if not texts:  # a number, whose digits would match unrelated ones
            continue
        for name in _VARIABLE.findall(str(reference.typed)):
            if not name:  # its name is itself a reference
                table |= dict.fromkeys(texts, str(reference.typed))
            elif value := os.environ.get(name):
                parts = [value, *value.splitlines(), *(text for text in texts if text in value)]
                parts += [piece for part in parts for piece in _url_parts(part)]
                parts += [part.strip().rstrip("/") for part in parts]
                table |= dict.fromkeys(parts, f"${{oc.env:{name}}}")
    return table


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens a nested config to the schema's dotted keys."""
    flat = {}
    for name, value in tree.items():
        if (key := f"{prefix}{name}") in keys.KEY_TYPES:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= dotted(value, f"{key}.")
    return flat


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _url_parts(text: str) -> list[str]:
    try:
        url = urlsplit(text)
    except ValueError:
        return []
    parts = [url.netloc.rpartition("@")[2], unquote(url.password or ""), url.query]
    return parts if url.netloc else []
