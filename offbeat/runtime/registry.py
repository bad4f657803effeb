"""Where roles announce themselves to the controller."""

import asyncio
from collections import defaultdict

from offbeat.runtime.rpc import Address, remote


class Registry:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._addresses: dict[str, asyncio.Future[Address]] = defaultdict(loop.create_future)
        self.finished = asyncio.Event()

    @remote
    async def attend(self, key: str, address: Address) -> None:
        """Returns when the run has finished. If it breaks off instead, the controller is gone."""
        if not self._addresses[key].done():
            self._addresses[key].set_result(address)
        await self.finished.wait()

    async def address_of(self, key: str) -> Address:
        try:
            return await self._addresses[key]
        finally:
            del self._addresses[key]
