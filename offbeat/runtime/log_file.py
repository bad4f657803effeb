"""A log file with a cap on its size, and without values from the environment.

Usage: python -m offbeat.runtime.log_file FILE, which copies its standard input into the log.
"""

import codecs
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from offbeat.configs import hiding
from offbeat.runtime.child_process import STOP_SIGNALS, python_module
from offbeat.runtime.process_setup import LOG_FORMAT

MAX_BYTES = 4 << 20  # of the log, and of the one older part that is kept beside it
VARIABLE = "OFFBEAT_LOG"  # tells a process which log its output goes to
DRAIN_S = 2  # the longest wait for the last output of a process that has ended
_CHUNK_BYTES = 1 << 16


class LogFile:
    """A text stream. When NAME.log is full it becomes NAME.log.1, and its end starts the next."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("a+b", buffering=0)

    def write(self, text: str) -> None:
        content = hiding.hidden(text).encode(errors="replace")[-MAX_BYTES // 2 :]
        with contextlib.suppress(OSError):  # on a full disk, which the run's own error reports
            if (size := self._file.seek(0, os.SEEK_END)) + len(content) > MAX_BYTES:
                self._rotate(size)
            self._file.write(content)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _rotate(self, size: int) -> None:
        ending = os.pread(self._file.fileno(), _CHUNK_BYTES, max(0, size - _CHUNK_BYTES))
        with contextlib.suppress(FileNotFoundError):
            self._path.replace(f"{self._path}.1")
        full, self._file = self._file, self._path.open("a+b", buffering=0)
        full.close()
        self._file.write(ending)  # so that a traceback is never split between the two


@contextlib.contextmanager
def pipe_into(path: Path) -> Iterator[tuple[int, threading.Thread]]:
    """A descriptor to give a child as its output, and the thread that copies until that closes."""
    log = LogFile(path)
    source, target = os.pipe()
    copier = threading.Thread(target=_copy, args=(source, log), daemon=True)
    copier.start()
    try:
        yield target, copier
    finally:
        os.close(target)


def redirect_output(path: Path) -> None:
    """Send this process's output to a log, unless our Host has done so already.

    Another process does the copying, so that a crash loses no output.
    """
    if VARIABLE in os.environ:
        return
    command = [*python_module(__name__), str(path)]
    copier = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert copier.stdin
    with copier.stdin as pipe:
        os.dup2(pipe.fileno(), 1)
        os.dup2(pipe.fileno(), 2)


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Write offbeat's log records, and any error that ends the block, to a file."""
    file = LogFile(path)
    root, handler = logging.getLogger("offbeat"), logging.StreamHandler(file)
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    try:
        yield
    except (Exception, KeyboardInterrupt):
        root.exception("The run stopped.")
        raise
    finally:
        root.removeHandler(handler)
        file.close()


def _copy(source: int, log: LogFile) -> None:
    decoder, held = codecs.getincrementaldecoder("utf-8")("replace"), ""
    with contextlib.closing(log):
        while chunk := os.read(source, _CHUNK_BYTES):
            whole, held = hiding.split_unfinished(held + decoder.decode(chunk))
            log.write(whole)
        log.write(held)
    os.close(source)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    _copy(0, LogFile(Path(sys.argv[1])))
