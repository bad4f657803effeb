"""Prints what the commands have to say, with secrets and control characters hidden."""

import sys
from collections.abc import Callable, Sequence
from typing import TextIO

from offbeat.configs import hiding
from offbeat.configs.text import printable

Say = Callable[[str], None]  # shows the user a line of progress, or a warning
_PLACES = ("run_dir", "model_dir", "sweep_dir", "path", "url")


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_result(result: object, as_json: bool, text: str, file: TextIO | None = None) -> None:
    import msgspec

    if as_json and hiding.table():  # a script needs the real place of a command's output
        result = msgspec.to_builtins(result)
        places = {k: result[k] for k in _PLACES if isinstance(result, dict) and k in result}
        result = hiding.hidden_in(result) | places if places else hiding.hidden_in(result)
    line = msgspec.json.encode(result).decode() if as_json else printable(text)
    print(line, file=file, flush=True)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose columns are as wide as their longest cells."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
