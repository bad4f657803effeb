"""Write a timeline in Chrome's trace event format, which ui.perfetto.dev opens."""

import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

from offbeat.runtime.files import writing

_END = b"\n]\n"


class Trace:
    """Collects spans, in the times of `time.monotonic`. Without a path, it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._events: list[dict[str, Any]] = []
        self._lanes: dict[str, int] = {}
        self._tracks: dict[tuple[str, str], int] = {}
        self._numbers = itertools.count(1)
        self._has_written = False
        self._epoch_s = time.time() - time.monotonic()

    def span(self, lane: str, name: str, start: float, end: float, **details: object) -> None:
        """Add a span. Each name has one track in its lane, so its spans must not overlap."""
        if self._path:
            place = {"pid": self._lane(lane), "tid": self._track(lane, name), "name": name}
            times = {"ts": self._micros(start), "dur": self._micros(end) - self._micros(start)}
            self._events.append({"ph": "X", **place, **times, "args": details})

    def overlapping(
        self, lane: str, name: str, start: float, end: float, **details: object
    ) -> None:
        """Add a span that may overlap others of its name."""
        if self._path:
            event = {"pid": self._lane(lane), "name": name, "cat": name, "id": next(self._numbers)}
            self._events.append({"ph": "b", **event, "ts": self._micros(start), "args": details})
            self._events.append({"ph": "e", **event, "ts": self._micros(end)})

    def flush(self) -> None:
        """Append the new events, leaving valid JSON. An earlier start's file is given a number."""
        if not (self._path and self._events):
            return
        path, text = self._path, ",\n".join(map(json.dumps, self._events)).encode()
        with writing(path):
            if self._has_written and path.exists():
                with path.open("r+b") as file:
                    file.seek(-len(_END), os.SEEK_END)
                    file.write(b",\n" + text + _END)
            else:
                if path.exists():
                    names = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(1))
                    path.rename(next(name for name in names if not name.exists()))
                path.write_bytes(b"[\n" + text + _END)
        self._events, self._has_written = [], True

    def _micros(self, moment: float) -> int:
        return round((self._epoch_s + moment) * 1e6)

    def _lane(self, lane: str) -> int:
        if lane not in self._lanes:
            self._lanes[lane] = next(self._numbers)
            self._name("process_name", lane, pid=self._lanes[lane])
        return self._lanes[lane]

    def _track(self, lane: str, name: str) -> int:
        if (lane, name) not in self._tracks:
            self._tracks[lane, name] = next(self._numbers)
            self._name("thread_name", name, pid=self._lanes[lane], tid=self._tracks[lane, name])
        return self._tracks[lane, name]

    def _name(self, kind: str, name: str, **place: int) -> None:
        self._events.append({"ph": "M", "name": kind, **place, "args": {"name": name}})
