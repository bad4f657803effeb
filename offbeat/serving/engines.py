"""Runs the clients' sampling requests on the engines."""

import asyncio
import contextlib
import weakref
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from offbeat.launch.fleet.fleet import Fleet
from offbeat.rollout.engines.client import BASE_WEIGHTS, Adapter, EngineClient, RequestFailed
from offbeat.rollout.engines.pool import EnginePool
from offbeat.runtime.process_handle import Lost
from offbeat.serving.errors import Failed
from offbeat.weight_sync.live_engine import LiveEngine

T = TypeVar("T")
Act = Callable[[EngineClient, Adapter], Awaitable[T]]

_IDLE_ADAPTERS = 4  # that an engine keeps, since they may be asked for again
_ATTEMPTS = 3


@dataclass
class _Loaded:
    names: OrderedDict[str, None] = field(default_factory=OrderedDict)  # the last used comes last
    users: Counter[str] = field(default_factory=Counter)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Engines:
    """Gives each request a slot on an engine, and loads the request's adapter there first."""

    def __init__(self, fleet: Fleet, max_episodes: int, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._pool: EnginePool[LiveEngine] = EnginePool(max_episodes)
        self._loaded: weakref.WeakKeyDictionary[LiveEngine, _Loaded] = weakref.WeakKeyDictionary()
        fleet.on_change(lambda: self._pool.use(fleet.engines))
        self._pool.use(fleet.engines)

    async def run(self, folder: Path | None, sequences: int, act: Act[T]) -> T:
        """Run `act` with the adapter in `folder`, if any. If its engine is lost, try another."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(Lost):
                async with self._pool.reserve(sequences) as engine, engine.answerable():
                    return await self._run_on(engine, folder, act)
        raise Failed(f"{_ATTEMPTS} engines in a row were lost during this request.")

    async def _run_on(self, engine: LiveEngine, folder: Path | None, act: Act[T]) -> T:
        loaded = self._loaded.setdefault(engine, _Loaded())
        adapter = Adapter(folder.name, 0) if folder else BASE_WEIGHTS
        loaded.users += (held := Counter([adapter.name]))
        try:
            # If a client's cancel cut a load short, nobody would know what the engine has.
            await asyncio.shield(self._prepare(engine, loaded, folder))
            async with asyncio.timeout(self._timeout_s):
                result = await act(engine.client, adapter)
        except RequestFailed as error:
            raise Failed(str(error)) from None
        except TimeoutError:
            raise Failed(f"It took longer than rollout.timeout_s={self._timeout_s:g}.") from None
        finally:
            loaded.users -= held
        engine.handle.has_worked = True
        return result

    async def _prepare(self, engine: LiveEngine, loaded: _Loaded, folder: Path | None) -> None:
        async with loaded.lock:
            if engine.version is None:
                await engine.client.resume()
                engine.note_sync(0)
            if folder is None:
                return
            if folder.name not in loaded.names:
                idle = [name for name in loaded.names if not loaded.users[name]]
                for name in idle[:-_IDLE_ADAPTERS]:
                    del loaded.names[name]
                    await engine.client.unload_adapter(name)
                with engine.loading():
                    await engine.client.load_adapter(folder.name, str(folder))
            loaded.names[folder.name] = None
            loaded.names.move_to_end(folder.name)
