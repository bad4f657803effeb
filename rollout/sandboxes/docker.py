"""Sandboxes made by a Docker engine on this node."""

import asyncio
import contextlib
import functools
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.rollout.sandboxes import host, supervised
from offbeat.rollout.sandboxes.interface import LiveSandbox, SandboxError, SandboxKind, import_sdk

CHANNEL = "/.offbeat/channel"
SUPERVISOR_MB = 128


class Docker(SandboxKind):
    """Creates the sandboxes of `sandbox.kind=docker`."""

    advice = "It needs a Docker engine on this node that you may use: check `docker info`."

    def __init__(self, config: SandboxConfig, gateway: Path | None) -> None:
        super().__init__(config, gateway)
        self._sdk = import_sdk("docker")
        self._binds, self._supervisor = host.supervisor_in_image(config, CHANNEL)
        self._threads = ThreadPoolExecutor(32)  # agents may fill the loop's own
        self._client: Any = None

    async def open(self) -> None:
        self._client = await self._call(self._sdk.from_env, max_pool_size=32)
        if self._client.api.base_url != "http+docker://localhost":
            raise ConfigError("sandbox.kind=docker mounts this node's files. Unset DOCKER_HOST.")

    async def create(self, image: str) -> LiveSandbox:
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as door:
            door.bind(f"{folder}/channel")
            Path(folder, "channel").chmod(0o666)  # the container's root may be another user
            door.listen()
            door.setblocking(False)
            container = await self._call(self._container, image, Path(folder, "channel"))

            async def destroy() -> None:
                with contextlib.suppress(SandboxError):  # it also removes itself
                    await self._call(container.remove, force=True, v=True)

            async with contextlib.AsyncExitStack() as on_failure:
                on_failure.push_async_callback(destroy)
                await self._call(container.start)
                channel = await self._accept(door, container)
                sandbox = supervised.Supervised(channel, destroy, self._engine_is_down)
                on_failure.callback(channel.close)
                await sandbox.greet(self.gateway)
                on_failure.pop_all()
        return sandbox

    async def close(self) -> None:
        if self._client:
            self._client.close()
        self._threads.shutdown(wait=False)

    def _container(self, image: str, channel: Path) -> Any:
        try:
            self._client.images.get(image)
        except self._sdk.errors.ImageNotFound:
            self._client.images.pull(image)
        binds = [*self._binds, (channel, CHANNEL)]
        memory = (self.config.memory_mb + SUPERVISOR_MB) << 20
        return self._client.containers.create(
            image,
            self._supervisor[1:],
            entrypoint=self._supervisor[:1],
            user="0:0",
            init=False,
            auto_remove=True,  # once the supervisor loses its channel
            network_mode="none",
            use_config_proxy=False,
            healthcheck={"test": ["NONE"]},
            mounts=[self._sdk.types.Mount(to, str(at), "bind", True) for at, to in binds],
            mem_limit=memory,
            memswap_limit=memory,
            pids_limit=self.config.processes + 2,
            security_opt=["no-new-privileges"],
            labels={"offbeat": "sandbox"},
        )

    async def _accept(self, door: socket.socket, container: Any) -> socket.socket:
        for tick in range(1, int(supervised.START_S * 50)):
            with contextlib.suppress(BlockingIOError):
                return door.accept()[0]
            await asyncio.sleep(0.02)
            if tick % 50 == 0:
                await self._call(container.reload)  # fails if it has exited
        raise SandboxError("A container started, but its supervisor did not.")

    async def _engine_is_down(self) -> bool:
        with contextlib.suppress(SandboxError):
            return not await self._call(self._client.ping)
        return True

    async def _call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        call = functools.partial(function, *args, **options)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except (self._sdk.errors.DockerException, OSError) as error:
            raise SandboxError(f"Docker: {error}") from error
