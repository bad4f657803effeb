"""The state that all routes of a running server share."""

import asyncio
from dataclasses import dataclass, field

from offbeat.runtime.supervisor import Background
from offbeat.serving.base_model import BaseModel
from offbeat.serving.engines import Engines
from offbeat.serving.futures import Futures
from offbeat.serving.sessions import ApiSession, ClientModel, Sessions
from offbeat.serving.store import CheckpointStore
from offbeat.serving.tenants import Tenants

_LOOK_EVERY_S = 1


@dataclass(frozen=True)
class ServerState:
    """The parts of a running server, which also ends silent sessions and expired checkpoints."""

    base: BaseModel
    tenants: Tenants
    engines: Engines
    store: CheckpointStore
    futures: Futures
    background: Background
    sessions: Sessions = field(default_factory=Sessions)

    def end(self, session: ApiSession) -> None:
        """End a session. Its models first finish their queued work, which may be a last save."""
        del self.sessions.live[session.id]
        for request_id in session.open_samples:
            self.futures.cancel(request_id)
        for model in session.models.values():
            self.tenants.expect_drop(model)
            self.background(self._drop_when_idle(model))

    async def end_what_lapses(self) -> None:
        while True:
            for session in self.sessions.silent_for(self.base.job.config.serve.session_timeout_s):
                self.end(session)
            await self.store.delete_expired()
            await asyncio.sleep(_LOOK_EVERY_S)

    async def _drop_when_idle(self, model: ClientModel) -> None:
        while not model.order.is_idle:
            await asyncio.sleep(_LOOK_EVERY_S)
        await self.tenants.drop(model)
