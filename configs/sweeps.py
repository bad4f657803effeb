"""Separates the overrides that Hydra should sweep from those that every trial shares."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from offbeat.configs import keys
from offbeat.configs.errors import ConfigError
from offbeat.configs.overrides import items, read_override, unquoted

# A comma in these is part of the value, unless each side of it is in quotes or brackets.
_WITH_COMMAS = (*keys.PROSE, *keys.COMMA_LISTS, "engine.args")


@dataclass
class SweepOverrides:
    """The command line of `offbeat train -m`, sorted by who reads each override."""

    shared: list[str] = field(default_factory=list)
    swept: list[str] = field(default_factory=list)  # in Hydra's grammar
    hydra: list[str] = field(default_factory=list)  # for Hydra itself


def split(overrides: Sequence[str]) -> SweepOverrides:
    parts = SweepOverrides()
    for override in overrides:
        key, _, text = override.lstrip("+~").partition("=")
        if re.match("hydra[./]", key):
            parts.hydra.append(override)
        elif choices := _choices(key, text):
            if key not in keys.GROUPS:
                keys.check_key(key)
            if key == "run.dir":
                raise ConfigError("run.dir can't be swept. Each trial gets a folder inside it.")
            parts.swept.append(f"{'++' if keys.open_parent(key) else ''}{key}={choices}")
        else:
            read_override(override)
            parts.shared.append(override)
    return parts


def from_hydra(override: str) -> str:
    """A trial's override as Hydra gives it, in the form that `compose` reads."""
    key, _, text = override.lstrip("+").partition("=")
    value = OverridesParser.create().parse_override(f"value={text}").value()
    return f"{key}={value if isinstance(value, str) else text}"


def _choices(key: str, text: str) -> str | None:
    if keys.holds_text(key) and not text.startswith("choice("):
        choices = items(f"[{text}]")
        is_prose = key in _WITH_COMMAS and any(c == unquoted(c) and c[0] != "[" for c in choices)
        if len(choices) < 2 or is_prose or text.startswith("{"):
            return None
        # Hydra's grammar would reject or mangle ordinary paths.
        return ",".join(QuotedString(unquoted(c), Quote.single).with_quotes() for c in choices)
    try:
        is_sweep = OverridesParser.create().parse_override(f"value={text}").is_sweep_override()
    except (HydraException, RecursionError, ValueError):
        return None  # the schema's check says what the key takes
    return text if is_sweep else None


def grid_size(swept: list[str], most: int) -> int:
    """The size of a sweep's grid, counting at most `most` + 1 values a key, and a glob as 1."""
    size = 1
    for item in OverridesParser.create().parse_overrides(swept):
        if not item.is_discrete_sweep():
            raise ConfigError(f"{item.input_line} needs a sweeper, such as hydra/sweeper=optuna.")
        if item.value_type != ValueType.GLOB_CHOICE_SWEEP:
            try:
                size *= sum(1 for _ in itertools.islice(item.sweep_iterator(), most + 1))
            except ValueError as error:
                raise ConfigError(f"Can't sweep {item.input_line}: {error}.") from None
            except ArithmeticError:
                raise ConfigError(f"Can't sweep {item.input_line}. Give finite numbers.") from None
    return size
