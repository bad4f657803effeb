"""The controller's service at which new processes announce their addresses."""

import asyncio
from collections import defaultdict

from offbeat.runtime.rpc import Address, remote


class Registry:
    """Gives the controller each process's address, and tells the processes when the run is over."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._addresses: dict[str, asyncio.Future[Address]] = defaultdict(loop.create_future)
        self.finished = asyncio.Event()

    @remote
    async def attend(self, key: str, address: Address) -> None:
        """Announce a process, and wait for the run's end. It fails if the controller is gone."""
        if not self._addresses[key].done():
            self._addresses[key].set_result(address)
        await self.finished.wait()

    async def address_of(self, key: str) -> Address:
        try:
            return await self._addresses[key]
        finally:
            del self._addresses[key]
