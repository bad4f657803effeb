"""A cap on the number of sandboxes, which all of a run's processes on a node share.

A slot is a name in the abstract namespace of Unix sockets: one process at a time can hold it, it is
free once that process dies, and it leaves no file.
"""

import asyncio
import errno
import hashlib
import os
import random
import socket

POLL_S = 0.02


class Slots:
    """A semaphore across processes, which is fair to those that wait."""

    def __init__(self, run_id: str, count: int) -> None:
        self._prefix = f"\0offbeat-{os.getuid()}-{hashlib.sha256(run_id.encode()).hexdigest()[:32]}"
        self._count = count
        self._queue = asyncio.Lock()
        self._waited = False

    def free(self) -> socket.socket | None:
        """A slot, if there is one. Closing it gives it back."""
        return next(filter(None, (self._hold(str(n)) for n in range(self._count))), None)

    async def take(self) -> socket.socket:
        """Waits for a slot. The process that holds the name `next` gets the next free one."""
        async with self._queue:
            if self._waited:  # give other processes their chance to be next
                await asyncio.sleep(random.uniform(0, POLL_S))
            self._waited = False
            while not (turn := self._hold("next")):
                await asyncio.sleep(POLL_S)
            with turn:
                while not (slot := self.free()):
                    self._waited = True
                    await asyncio.sleep(POLL_S)
            return slot

    def wanted(self) -> bool:
        """Whether any process is waiting for a slot."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return self._queue.locked() or probe.connect_ex(f"{self._prefix}-next") == 0

    def _hold(self, name: str) -> socket.socket | None:
        held = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            held.bind(f"{self._prefix}-{name}")
        except OSError as error:
            held.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        return held
