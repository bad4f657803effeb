"""Start a run's roles as children of the controller, and connect to them."""

import asyncio
import contextlib
import os
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from offbeat.configs.errors import ConfigError, RunError
from offbeat.launch import network, rpc
from offbeat.launch.launchers.engines import engine_process
from offbeat.launch.launchers.registry import Registry
from offbeat.launch.launchers.supervisor import Supervisor
from offbeat.launch.preflight import Job
from offbeat.launch.roles.service import Service, Ticket
from offbeat.rollout.engines.client import Endpoint, EngineClient, EngineError, new_session
from offbeat.rollout.lifeline import python_module

_READY_POLL_S = 0.1


@dataclass(frozen=True)
class Meeting:
    """Where roles find the controller."""

    listener: socket.socket = field(default_factory=lambda: network.listen(network.LOOPBACK))
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    learners_exist: bool = False  # torchrun has started them


class LocalLauncher:
    def __init__(
        self, job: Job, meeting: Meeting, registry: Registry, session: aiohttp.ClientSession
    ) -> None:
        self.supervisor = Supervisor(job.config.run.stall_timeout_s)
        self._job, self._meeting, self._registry, self._session = job, meeting, registry, session
        self._timeout_s = job.config.run.timeout_s
        self.host: str = meeting.listener.getsockname()[0]
        self._url = network.url_of(meeting.listener)
        # On a local disk: file stores need locks, which the run folder's may lack.
        self._scratch = tempfile.TemporaryDirectory(prefix="offbeat-")
        self.sync_host = self._find_sync_host()
        self.group_env: dict[str, str] = {}
        if self.sync_host == network.LOOPBACK:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                self.group_env[name] = os.environ.get(name, network.loopback_interface())

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, job: Job, meeting: Meeting) -> AsyncIterator["LocalLauncher"]:
        registry = Registry()
        async with new_session() as session:
            launcher = cls(job, meeting, registry, session)
            server = await rpc.serve(registry, meeting.listener, meeting.token)
            try:
                yield launcher
                registry.finished.set()
            finally:
                await launcher.supervisor.kill_children()
                await server.cleanup()
                launcher._scratch.cleanup()

    def _find_sync_host(self) -> str:
        """The address at which engines reach the learner."""
        try:
            hosts = {
                network.address_towards(urlsplit(url).hostname or "")
                for url in self._job.config.engine.urls
            }
        except OSError as error:
            raise ConfigError(f"A host of engine.urls can't be reached: {error}") from None
        return max(hosts | {self.host}, key=lambda host: host != network.LOOPBACK)

    async def learners(self) -> list[rpc.Peer]:
        return await self._roles("learner", self._job.placement.learners)

    async def actors(self) -> list[rpc.Peer]:
        return await self._roles("actor", self._job.config.rollout.actors)

    async def engines(self) -> list[EngineClient]:
        urls, started = self._job.config.engine.urls, self._job.placement.engine_gpus
        clients = await asyncio.gather(
            *(self._attach(index, url) for index, url in enumerate(urls)),
            *(self._start_engine(index) for index in range(len(started))),
        )
        for client in clients:
            self.supervisor.watch(f"{client.name} at {client.endpoint.url}", client.model_info)
        return clients

    async def _spawn(self, name: str, command: list[str], env: dict[str, str]) -> None:
        env = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | env
        await self.supervisor.spawn(name, command, env, self._job.folder.log(name))

    async def _roles(self, role: str, count: int) -> list[rpc.Peer]:
        async def start(name: str) -> rpc.Peer:
            token = self._meeting.token
            if not (role == "learner" and self._meeting.learners_exist):
                command = [*python_module(f"offbeat.launch.roles.{role}"), name]
                await self._spawn(name, command, Ticket(self._url, token, self.host).to_env())
            peer = rpc.Peer(
                self._session, await self._registry.address_of(name, self._timeout_s), token
            )
            self.supervisor.watch(str(peer.address), lambda: peer.call(Service.ping))
            return peer

        return await asyncio.gather(*(start(f"{role}-{index}") for index in range(count)))

    async def _attach(self, index: int, url: str) -> EngineClient:
        key = os.environ.get("SGLANG_API_KEY", "")
        admin_key = os.environ.get("SGLANG_ADMIN_API_KEY", key)
        endpoint = Endpoint(f"engine-{index}", url.rstrip("/"), key, admin_key)
        await EngineClient(
            self._session, endpoint, self._job.config.run.stall_timeout_s
        ).model_info()
        return EngineClient(self._session, endpoint, self._timeout_s)

    async def _start_engine(self, index: int) -> EngineClient:
        name, token = f"engine-{index}", self._meeting.token
        with network.reserve_port() as holder:
            command, env = engine_process(
                self._job, index, holder.getsockname()[1], token, Path(self._scratch.name)
            )
            await self._spawn(name, command, self.group_env | env)
            endpoint = Endpoint(name, network.url_of(holder), token, token)
            client = EngineClient(self._session, endpoint, self._timeout_s)
            try:
                async with asyncio.timeout(self._timeout_s):
                    while not await _is_ready(client):
                        await asyncio.sleep(_READY_POLL_S)
            except TimeoutError:
                raise RunError(
                    f"{name} was not ready within run.timeout_s={self._timeout_s:g}. "
                    f"Its log is {self._job.folder.log(name)}."
                ) from None
        return client


async def _is_ready(client: EngineClient) -> bool:
    try:
        await client.ready()
    except EngineError:
        return False
    return True
