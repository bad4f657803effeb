"""The building blocks of the config's sections: value types, base classes and shared checks."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from offbeat.configs.errors import ConfigError

_FINITE = 1e30

Count = Annotated[int, Meta(ge=1, le=2**31)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[float, Meta(gt=0, le=_FINITE)]
NonNegative = Annotated[float, Meta(ge=0, le=_FINITE)]
Number = Annotated[float, Meta(ge=-_FINITE, le=_FINITE)]
Unit = Annotated[float, Meta(ge=0, le=1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Portion = Annotated[float, Meta(gt=0, le=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Samples = Annotated[int, Meta(ge=1, le=4096)]
Text = Annotated[str, Meta(min_length=1)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of config keys. The text below each field becomes its row in the manual."""

    def check(self) -> None:
        """Raises ConfigError if this section's keys contradict each other."""


class MayChangeSection(Section, frozen=True):
    """A section whose keys may all change when a run resumes."""


def changed(section: Section, *names: str) -> list[str]:
    """The keys among `names` that are not at their default."""
    default = type(section)()
    return [name for name in names if getattr(section, name) != getattr(default, name)]


def check_url(url: str, where: str, key_variable: str = "SGLANG_ADMIN_API_KEY") -> None:
    if "@" in url:
        raise ConfigError(f"{where} may hold no password. Set {key_variable} instead.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{where} holds {url!r:.200}. Give a URL such as http://127.0.0.1:30000.")
