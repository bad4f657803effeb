"""Handle the signals that ask a run to save and stop, as before a time limit or a preemption."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from offbeat.runtime.child_process import STOP_SIGNALS

EXIT_CODE = 75  # EX_TEMPFAIL: run the same command again


class Stopped(BaseException):
    """A signal has stopped the run. Like KeyboardInterrupt, this passes `except Exception`."""


class Stop:
    """A flag that a stop signal sets."""

    def __init__(self) -> None:
        self.requested = False
        self._reaction: Callable[[], object] = lambda: None

    def check(self) -> None:
        if self.requested:
            raise Stopped

    @contextlib.contextmanager
    def reacting(self, reaction: Callable[[], object]) -> Iterator[None]:
        """Run `reaction` in the signal's handler during the block. Pass `check` to interrupt."""
        before, self._reaction = self._reaction, reaction
        try:
            self.check()
            yield
        finally:
            self._reaction = before

    def handle(self, number: int, frame: object) -> None:
        if not self.requested:
            self.requested = True
            self._reaction()


@contextlib.contextmanager
def listening(restores: bool = False) -> Iterator[Stop]:
    """Handle stop signals. Later ones stay ignored unless `restores`, as Slurm sends several."""
    stop = Stop()
    before = {number: signal.signal(number, stop.handle) for number in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if stop.requested and not restores else handler)


def shield_children() -> None:
    """Keep Slurm's stop signals from our children, which must live until we have saved.

    Slurm signals every process of a job, and children inherit blocked signals. One thread goes on
    receiving them for this process.
    """
    if "SLURM_JOB_ID" in os.environ:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
