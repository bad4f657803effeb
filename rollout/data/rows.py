"""Packs a data row as JSON, so that it reaches its reward unchanged and without pickle."""

import base64
import datetime
import decimal
import json
import uuid
from collections.abc import Callable
from typing import Any

from offbeat.configs.errors import DataError
from offbeat.rollout.data.files import Row

MAX_DEPTH = 64


def check_depth(row: Row, place: str) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inner = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return
    raise DataError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels.")


# Rows travel as JSON, with a tag for each Parquet type that JSON lacks.
_TAG = "__offbeat_type__"
_EXTRA_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    decimal.Decimal: (str, decimal.Decimal),
    uuid.UUID: (str, uuid.UUID),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: (datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: (datetime.timedelta.total_seconds, lambda s: datetime.timedelta(seconds=s)),
}
_READERS = {kind.__name__: read for kind, (_, read) in _EXTRA_TYPES.items()}


def pack_row(row: Row, place: str) -> str:
    def tagged(value: Any) -> Row:
        for kind, (write, _) in _EXTRA_TYPES.items():
            if isinstance(value, kind):
                return {_TAG: kind.__name__, "value": write(value)}
        raise DataError(f"{place} holds a {type(value).__name__}, which a reward can't be sent.")

    try:
        packed = json.dumps(row, default=tagged)
        if _TAG in packed:  # the row may have such a key of its own
            unpack_row(packed)
    except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
        raise DataError(f"{place} can't be sent to a reward: {error!r:.200}") from None
    return packed


def unpack_row(packed: str) -> Row:

    def untagged(item: Row) -> Any:
        return _READERS[item[_TAG]](item["value"]) if _TAG in item else item

    return json.loads(packed, object_hook=untagged)
