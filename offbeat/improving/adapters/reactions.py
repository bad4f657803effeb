"""A built-in task environment of `offbeat improve`: `improve.adapter=reactions`."""

import contextlib
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.sections.base import Count
from offbeat.improving.api import Adapter, Feedback, Row
from offbeat.rollout.data.tasks import fold

MAX_POOL = 20_000  # conditions, which are all predicted at each turn
_MOST_SETTINGS = 24  # a column of more numbers than this may have been measured, and not set


class Pool(NamedTuple):
    """One task: the reaction conditions to search among, and the measured yield of each."""

    about: str
    yields: dict[str, float]  # by conditions


class Reactions(Adapter):
    """Searches a table of conditions for the best yield. A look-up stands for an experiment."""

    turns = 40
    optimism = 2.0

    def __init__(
        self,
        outcome: str = "yield",
        context: Sequence[str] = (),
        conditions: Sequence[str] = (),
        pool_size: Count | None = None,
    ) -> None:
        """Rows that agree in the `context` columns are one pool, or several of `pool_size`."""
        if fold(outcome) in map(fold, [*context, *conditions]):
            raise ConfigError(f"{outcome} is the outcome, so it can't be context or a condition.")
        self._outcome, self._context, self._conditions = outcome, context, conditions
        self._pool_size, self.columns = pool_size, (outcome, *context, *conditions)

    def tasks(self, rows: list[Row]) -> list[Pool]:
        measured: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        conditions = self._conditions or self._other_columns(rows)
        for row in rows:
            about, action = _fields(row, self._context), _fields(row, conditions)
            measured[about][action].append(outcome := row.number(self._outcome))
            self.worst = min(self.worst, outcome)
        pools = []
        for about, results in measured.items():
            actions = random.Random(0).sample(sorted(results), len(results))
            parts = max(1, len(actions) // self._pool_size) if self._pool_size else 1
            if len(actions) > parts * MAX_POOL:
                raise DataError(
                    f"A pool may hold {MAX_POOL:,} conditions. Set improve.args.pool_size."
                )
            for part in range(parts):
                yields = {a: statistics.fmean(results[a]) for a in actions[part::parts]}
                pools.append(Pool(about, yields))
        return pools

    def start(self, task: Pool) -> str:
        return task.about

    def actions(self, task: Pool) -> list[str]:
        return [*task.yields]

    def evaluate(self, task: Pool, path: list[str], action: str) -> Feedback:
        return Feedback(f"{self._outcome}: {task.yields[action]:.2g}", task.yields[action])

    def _other_columns(self, rows: list[Row]) -> list[str]:
        """The columns that are neither outcome nor context, and don't just number the rows."""
        taken = {*map(rows[0].column, self.columns)}
        names = [name for name in rows[0] if name not in taken]
        if not (names := [n for n in names if n.lower() not in ("entry", "id", "index", "#")]):
            raise DataError(f"{rows[0].place} has no column of conditions.")
        for name in (name for name in names if len(_numbers(rows, name)) > _MOST_SETTINGS):
            raise DataError(
                f"{rows[0].place}: {name!r:.60} may be a result, which would give the outcome "
                "away. Name the conditions in improve.args.conditions."
            )
        return names


def _numbers(rows: list[Row], name: str) -> set[float]:
    found = set()
    for row in {str(row[name]): row for row in rows}.values():
        with contextlib.suppress(DataError):
            found.add(row.number(name))
    return found


def _fields(row: Row, names: Sequence[str]) -> str:
    return "\n".join(f"{name}: {' '.join(str(row[name]).split())}" for name in names)
