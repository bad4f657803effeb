"""Loads the adapter that a config names, and splits its tasks into train, dev and test."""

import hashlib
import importlib
import inspect
import json
import random
import traceback
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from offbeat.configs.errors import ConfigError, DataError, OffbeatError, RunError
from offbeat.configs.sections.data import DataConfig
from offbeat.configs.sections.improve import ImproveConfig
from offbeat.improving.api import Adapter, Row
from offbeat.rollout.data.sources import read_source
from offbeat.rollout.data.tasks import fold
from offbeat.rollout.user_code.named_code import load_users

MAX_ROWS = 1_000_000
BUILTIN_ADAPTERS = ("code_repair", "gui", "protocols", "reactions")


@dataclass(frozen=True)
class SplitTask:
    """One of the adapter's tasks, with an id that the stored feedback refers to."""

    id: str  # its split and its place there
    value: Any  # as the adapter made it


@dataclass(frozen=True)
class Domain:
    """An adapter with its tasks in three splits, and the most turns that an episode may take."""

    adapter: Adapter
    turns: int
    train: list[SplitTask]
    dev: list[SplitTask]
    test: list[SplitTask]

    @property
    def has_policy(self) -> bool:
        return type(self.adapter).actions is Adapter.actions

    @property
    def needs_sandbox(self) -> bool:
        return "sandbox" in inspect.signature(self.adapter.evaluate).parameters

    @property
    def fingerprint(self) -> str:
        return _digest([_digest(task.value) for task in self.train + self.dev + self.test])


def load_domain(improve: ImproveConfig, data: DataConfig) -> Domain:
    adapter = make_adapter(improve)
    if isinstance(data.eval, dict):
        sources = {"train": data.train, **data.eval}
        splits = {name: read_tasks(adapter, source) for name, source in sources.items()}
        _check_apart(splits)
    else:
        tasks = read_tasks(adapter, data.train)
        random.Random(0).shuffle(tasks)  # by no seed of the run, so that runs can be compared
        dev, test = (round(len(tasks) * f) for f in (improve.dev_fraction, improve.test_fraction))
        splits = {"dev": tasks[:dev], "test": tasks[dev:][:test], "train": tasks[dev + test :]}
    if not all(splits.values()):
        counts = ", ".join(f"{len(tasks)} for {name}" for name, tasks in splits.items())
        raise DataError(
            f"Each split needs a task, and the data gives {counts}. {more_tasks(improve)}, or "
            "change improve.dev_fraction and improve.test_fraction."
        )
    named = {s: [SplitTask(f"{s}/{n}", t) for n, t in enumerate(splits[s])] for s in splits}
    return Domain(adapter, improve.turns or adapter.turns, **named)


def more_tasks(config: ImproveConfig) -> str:
    if config.adapter == "reactions":
        return "Make more pools, with improve.args.context and improve.args.pool_size"
    return "Add tasks"


def make_adapter(config: ImproveConfig) -> Adapter:
    name = config.adapter or ""
    if name in BUILTIN_ADAPTERS:
        module = importlib.import_module(f"offbeat.improving.adapters.{name}")
        kind = getattr(module, name.title().replace("_", ""))
    elif ":" in name:
        kind = load_users("improve.adapter", name)
    else:
        raise ConfigError(f"Set improve.adapter to {', '.join(BUILTIN_ADAPTERS)} or FILE.py:CLASS.")
    if not (isinstance(kind, type) and issubclass(kind, Adapter)):
        raise ConfigError(f"improve.adapter={name} must be a subclass of offbeat.Adapter.")
    for method in ("start", "evaluate"):
        if getattr(kind, method) is getattr(Adapter, method):
            raise ConfigError(f"improve.adapter={name} has no method `{method}`.")
    try:
        inspect.signature(kind).bind(**config.args)
    except TypeError as error:
        names = ", ".join(inspect.signature(kind).parameters) or "none"
        raise ConfigError(f"improve.args of {name}: {error}. It takes: {names}.") from None
    args = _typed(config.args, kind) if name in BUILTIN_ADAPTERS else config.args
    return guarded(lambda: kind(**args), "starting")


def read_tasks(adapter: Adapter, sources: Any) -> list[Any]:
    """Read the sources' tasks. Duplicates are dropped, so that no task can be in two splits."""
    wanted, rows = {*map(fold, adapter.columns)}, list[Row]()

    def is_header(cells: list[str]) -> bool:
        return bool(wanted & {*map(fold, cells)})

    for source in [sources] if isinstance(sources, str) else sources:
        for place, cells in read_source(source, "train", is_header):
            if len(rows) == MAX_ROWS:
                raise DataError(f"{place} is past the limit of {MAX_ROWS:,} rows.")
            if any(value not in (None, "") for value in cells.values()):
                rows.append(row := Row(cells, place))
                for name in adapter.columns:
                    row.column(name)
    if not rows:
        raise DataError(f"{sources} has no rows.")
    return guarded(lambda: [*{_digest(t): t for t in adapter.tasks(rows)}.values()], "in `tasks`")


def guarded(function: Callable[[], Any], doing: str) -> Any:
    """Call the adapter's code. An error in it becomes a RunError that says what it was `doing`."""
    try:
        return function()
    except OffbeatError:
        raise
    except Exception as error:
        raise failure(error, doing) from None


def failure(error: Exception, doing: str) -> RunError:
    trace = "".join(traceback.format_exception(error, limit=-3))
    return RunError(f"The adapter failed {doing}. Mend it, and run the same command.\n{trace}")


def _typed(args: dict[str, Any], kind: type[Adapter]) -> dict[str, Any]:
    hints, typed = typing.get_type_hints(kind.__init__, include_extras=True), {}
    for name, value in args.items():
        try:
            typed[name] = msgspec.convert(value, hints[name])
        except msgspec.ValidationError as error:
            raise ConfigError(f"improve.args.{name}={value!r:.80}: {error}.") from None
    return typed


def _check_apart(splits: dict[str, list[Any]]) -> None:
    seen: dict[str, str] = {}
    for name, tasks in splits.items():
        for number, task in enumerate(tasks, 1):
            if (first := seen.setdefault(_digest(task), name)) != name:
                raise DataError(f"Task {number} of {name} is also in {first}. Remove one of them.")


def _digest(value: Any) -> str:
    plain = msgspec.to_builtins(value, str_keys=True, enc_hook=_plain)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, str):  # a subclass
        return str(value)
    if hasattr(value, "tolist"):  # numpy's
        return value.tolist()
    raise TypeError(f"a task must be a value that JSON can hold, not {value!r:.60}")
