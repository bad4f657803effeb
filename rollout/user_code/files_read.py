"""Records which files a user's reward or agent reads, so that a later change to one is noticed.

Python reports each file that a process opens to an audit hook. That finds prompt files, rubrics
and imported modules wherever they lie. Each gets a small record in the run's `files-read/` folder,
which workers on any node can write without a lock.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import stat
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any, BinaryIO

from offbeat.configs.hiding import hidden, revealed

FOLDER = "files-read"
MAX_FILES = 10_000  # that one process looks at
_WHOLE_FILE_BYTES, _BLOCKS = 16 << 20, 4
_SYSTEM = ("/dev", "/proc", "/sys", "/run", "/etc", "/usr/lib", "/usr/share")


def sample(file: BinaryIO, start: int, size: int, most: int) -> bytes:
    """A span of a file, or if it has over `most` bytes, that many in evenly spaced blocks."""
    blocks, block = (1, size) if size <= most else (_BLOCKS, most // _BLOCKS)
    places = (start + (size - block) * index // max(1, blocks - 1) for index in range(blocks))
    return b"".join(os.pread(file.fileno(), block, place) for place in places)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return hashlib.sha256(b"%d " % size + sample(file, 0, size, _WHOLE_FILE_BYTES)).hexdigest()


def changed(run_dir: Path, home: Path, forgets: bool = False) -> list[Path]:
    """The recorded files that are now different or gone. `forgets` records them as they are now."""
    found = []
    for record in (run_dir / FOLDER).glob("*.json"):
        try:
            name, before = json.loads(record.read_bytes())
        except (OSError, ValueError):  # its worker is writing it, or was killed
            continue
        now, path = None, home / revealed(name)
        with contextlib.suppress(OSError):
            now = digest(path)
        if now != before and not record.with_suffix(".written").exists():
            found.append(path)
            if forgets:
                record.unlink()  # it may be a hard link into the original of a copied run
                record.write_text(json.dumps([name, now]))
    return sorted(found)


@functools.cache
def watch(run_dir: Path, home: Path) -> None:
    """Records this process's reads from now on, if the run has a folder for that.

    Files under `home`, the folder of the user's code, are named from there, so that it may move.
    """
    if (run_dir / FOLDER).is_dir():
        sys.addaudithook(_Watcher(run_dir, home))


class _Watcher:
    """The audit hook. It records files that are read, unless the code itself writes them."""

    def __init__(self, run_dir: Path, home: Path) -> None:
        self._records, self._home, self._started = run_dir / FOLDER, home, time.time()
        self._read: set[str] = set()
        self._written: set[str] = set()
        packages = sys.modules["offbeat"].__path__
        ours = [*packages, Path(__file__).parents[1], sysconfig.get_path("stdlib")]
        ours += [run_dir / "code", self._records] if home.is_relative_to(run_dir) else [run_dir]
        self._ignored = tuple(f"{folder}/" for folder in (*ours, *_SYSTEM))
        self._settings = f"{os.path.expanduser('~')}/."  # noqa: PTH111

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            name, writes = arguments[0], bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        elif event in ("os.rename", "os.remove") and arguments[-1] == -1:  # rmtree gives a dir_fd
            name, writes = arguments[event == "os.rename"], True
        else:
            return
        # An error here would be raised from the user's own call.
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100
            if self._is_input(path) and (writes or self._is_unseen(path)):
                self._note(Path(path), writes)

    def _is_unseen(self, path: str) -> bool:
        return path not in self._read and len(self._read) < MAX_FILES

    def _is_input(self, path: str) -> bool:
        is_installed = "/site-packages/" in path or "/dist-packages/" in path
        is_setting = path.startswith(self._settings) and not path.startswith(f"{self._home}/")
        return not (is_installed or is_setting or path.startswith(self._ignored))

    def _note(self, path: Path, writes: bool) -> None:
        if path.suffix == ".pyc" and not writes:  # Python reads it in place of an unchanged module
            path = Path(importlib.util.source_from_cache(str(path)))
        seen = self._written if writes else self._read
        is_new = str(path) not in seen and len(seen) < MAX_FILES
        if is_new:
            seen.add(str(path))
        name = str(path.relative_to(self._home) if path.is_relative_to(self._home) else path)
        record = self._records / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json"
        if writes:  # so it is the code's own cache or log, which another worker may yet read
            is_beside_code = path.is_relative_to(self._home) and "__pycache__" not in path.parts
            if record.exists() or (is_new and is_beside_code):
                record.with_suffix(".written").touch()
        elif not record.exists() and stat.S_ISREG((status := path.stat()).st_mode):
            is_temporary = status.st_ctime > self._started and not path.is_relative_to(self._home)
            if not is_temporary and str(path) not in self._written:
                is_exact = Path(revealed(hidden(name))) == Path(name)
                content = json.dumps([hidden(name) if is_exact else name, digest(path)])
                with record.open("x") as file:
                    file.write(content)
