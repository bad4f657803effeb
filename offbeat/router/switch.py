"""Decides which model gets a request, for both the router's server and its in-process client."""

import os
import re
import time
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from offbeat.configs.errors import ConfigError
from offbeat.router.fitted import FittedRouter, short_name
from offbeat.router.prompts import prompt_of

Side = Literal["weak", "strong"]

COOLDOWN_S = 10  # for which a side that failed is tried last
_MODEL = re.compile(r"router-(.+?)-(\d*\.?\d+(?:e-?\d+)?)", re.A)


class Choice(NamedTuple):
    """The model that a router chose for a prompt, and the score that it gave."""

    side: Side
    score: float


class Switch:
    """Holds the routers by name, and remembers which model has failed lately."""

    def __init__(self, routers: Iterable[str | os.PathLike[str]]) -> None:
        self.routers: dict[str, FittedRouter] = {}
        self._failed_at: dict[Side, float] = {}
        for given in routers:
            if (name := short_name(given)) in self.routers:
                raise ConfigError(f"Two routers are named {name}. Rename one's file.")
            self.routers[name] = FittedRouter.open(given)

    def choose(self, model: Any, messages: Iterable[Any]) -> Choice:
        named = isinstance(model, str) and len(model) < 400 and _MODEL.fullmatch(model)
        if not named or named[1] not in self.routers:
            raise ConfigError(
                f"The model {model!r:.100} is unknown. Use router-NAME-THRESHOLD, "
                f"where NAME is {' or '.join(self.routers)}."
            )
        score = float(self.routers[named[1]].score([prompt_of(messages)])[0])
        return Choice("strong" if score >= float(named[2]) else "weak", score)

    def order(self, chosen: Side) -> list[Side]:
        """Return both sides in the order in which to try them."""
        sides: list[Side] = [chosen, "weak" if chosen == "strong" else "strong"]
        since = time.monotonic() - COOLDOWN_S
        return sorted(sides, key=lambda side: self._failed_at.get(side, since) > since)

    def failed(self, side: Side) -> None:
        self._failed_at[side] = time.monotonic()


def is_down(status: int) -> bool:
    """Whether an HTTP status calls for falling back, which would only hide any other error."""
    return status in (408, 429) or status >= 500


def key_variable(side: Side) -> str:
    return f"OFFBEAT_{side.upper()}_API_KEY"
