"""Where roles announce themselves to the controller."""

import asyncio
from collections import defaultdict

from offbeat.configs.errors import RunError
from offbeat.launch.rpc import Address, remote


class Registry:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._addresses: dict[str, asyncio.Future[Address]] = defaultdict(loop.create_future)
        self.finished = asyncio.Event()

    @remote
    async def attend(self, address: Address) -> None:
        """Returns when the run has finished. If it breaks off instead, the controller is gone."""
        self._addresses[address.name].set_result(address)
        await self.finished.wait()

    async def address_of(self, name: str, timeout_s: float) -> Address:
        try:
            return await asyncio.wait_for(self._addresses[name], timeout_s)
        except TimeoutError:
            raise RunError(f"{name} did not start within run.timeout_s={timeout_s:g}.") from None
