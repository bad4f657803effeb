"""The classes with which a user writes a domain for `offbeat improve`. `offbeat` exports them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from offbeat.configs.errors import DataError


class Row(dict[str, Any]):
    """A data row. A column is found in any letter case, and errors name the row."""

    def __init__(self, cells: Mapping[str, Any], place: str) -> None:
        super().__init__(cells)
        self.place = place  # such as "yields.csv, line 7"

    def column(self, name: str) -> str:
        """Return a column's name as the file spells it."""
        from offbeat.rollout.data.tasks import fold

        for spelt in [name] if name in self else (key for key in self if fold(key) == fold(name)):
            return spelt
        columns = ", ".join(repr(key[:40]) for key in [*self][:20])
        raise DataError(f"{self.place} has no column named {name}. Its columns: {columns}.")

    def __missing__(self, name: str) -> Any:
        return self[self.column(name)]

    def text(self, name: str) -> str:
        if not isinstance(value := self[name], str) or not value.strip():
            raise DataError(f"{self.place}: {name} must be text, not {value!r:.60}.")
        return str(value)

    def number(self, name: str) -> float:
        """Read a cell as a number, ignoring a %. A table with semicolons may use decimal commas."""
        from offbeat.rollout.data.files import LocalisedCell

        text = str(value := self[name]).strip().removesuffix("%").strip()
        text = text.replace(",", ".") if isinstance(value, LocalisedCell) else text
        is_number = re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text)
        if not (is_number and math.isfinite(float(text))):
            raise DataError(f"{self.place}: {name} must be a number, not {value!r:.60}.")
        return float(text)


class Feedback(Struct, frozen=True):
    """The result of really evaluating an action."""

    observation: str  # what happened. The world model learns to predict its embedding
    score: float | None = None  # higher is better. None takes the score of a later step
    state: str | None = None  # the next state, unless it is the same
    done: bool = False
    cost: float = 1.0  # in any unit


class Adapter:
    """The base class of a domain: its tasks, their states, and how an action is evaluated.

    `improve.args` go to the constructor. `start`, `evaluate` and `close` may be async. Plain ones
    run on threads.
    """

    columns: tuple[str, ...] = ()  # that every row has
    turns = 1  # the most steps of an episode, unless `improve.turns` is set
    worst = 0.0  # no score is lower. An episode that earns none gets this
    optimism = 0.0  # how many standard deviations are added to a predicted score

    def tasks(self, rows: list[Row]) -> Iterable[Any]:
        """Check the rows, or group them. A task is any value that JSON can hold."""
        return rows

    def start(self, task: Any) -> Any:
        """Return a task's first state, as text. A state is also the policy's prompt."""
        raise NotImplementedError

    def actions(self, task: Any) -> list[str]:
        """List a task's actions. Define this only for a closed set: no language model is used."""
        raise NotImplementedError

    def read(self, reply: str, state: str) -> str | None:
        """Return the action in the policy's reply, or None if it holds none."""
        return reply.strip() or None

    def evaluate(self, task: Any, path: list[str], action: str, *args: Any, **kwargs: Any) -> Any:
        """Return an action's Feedback. `path` has the actions so far. It may take `sandbox`."""
        raise NotImplementedError

    def close(self) -> Any:
        """Free any resources. This runs after each stage, and the adapter may be used again."""
