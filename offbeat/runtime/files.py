"""Write and read files so that a crash, or a full disk, leaves nothing half done unnoticed."""

import codecs
import contextlib
import errno
import json
import math
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from offbeat.configs.errors import DataError, RunError
from offbeat.configs.hiding import hidden_in

T = TypeVar("T")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path in any OSError of the block, since a full disk's error names no file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write {path}: {error.strerror or error}.") from None


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that even a crash leaves the old or the new. Its mode stays."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with writing(path):
        try:
            with partial.open("wb") as file:
                with contextlib.suppress(OSError):  # it is new, or the file system has no modes
                    shutil.copymode(path, partial)
                file.write(content)
            flush_to_disk(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: T) -> T:
    write_whole(path, msgspec.json.encode(value))
    return value


def write_report(path: Path, value: Any) -> None:
    """Write JSON in which references stand for any values from the environment."""
    write_json(path, hidden_in(msgspec.to_builtins(value)))


def make_output_private() -> None:
    """Let only its owner read the file that standard output goes to. It may show a key."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(mode := os.fstat(1).st_mode):
            os.fchmod(1, mode & stat.S_IRWXU)


def read_json(path: Path, kind: type[T], advice: str = "") -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"Can't read {path}: {error}. {advice}".rstrip()) from None


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems can't, for folders
            raise
    finally:
        os.close(descriptor)


def append_lines(path: Path, *records: Mapping[str, Any]) -> None:
    """Append records as JSON lines. JSON has no NaN or infinity, so those become null."""

    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    lines = (json.dumps({k: plain(v) for k, v in record.items()}) + "\n" for record in records)
    with writing(path), path.open("a") as file:
        file.write("".join(lines))


def read_lines(path: Path, kind: Any = dict[str, Any]) -> Iterator[Any]:
    """Read a file of JSON lines. A last line that a killed run left unfinished is skipped."""
    if not path.exists():
        return
    decoder = msgspec.json.Decoder(kind)
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield decoder.decode(text)
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n"):
                    raise DataError(f"{path}, line {number} is damaged: {error}") from None


def append_durably(journal: Path, line: Any) -> None:
    with writing(journal), journal.open("ab") as file:
        file.write(msgspec.json.encode(line) + b"\n")
        file.flush()
        os.fsync(file.fileno())


def reopen(journal: Path, kind: type[T]) -> Iterator[T]:
    """Read a journal of JSON lines, and make it ready for more."""
    cut_torn_line(journal)
    return read_lines(journal, kind)


def cut_torn_line(journal: Path) -> None:
    """Remove a last line that a killed run left unfinished, so that more can follow."""
    if journal.exists():
        with journal.open("rb") as file:
            whole = sum(len(line) for line in file if line.endswith(b"\n"))
        os.truncate(journal, whole)
