"""Sandboxes at Daytona, through version 2 of its SDK."""

import contextlib
import hashlib
import uuid
from typing import Any

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.rollout.sandboxes import remote
from offbeat.rollout.sandboxes.interface import LiveSandbox, SandboxKind, import_sdk


class Daytona(SandboxKind):
    """Creates the sandboxes of `sandbox.kind=daytona`."""

    advice = "Set DAYTONA_API_KEY to a key that may write and delete sandboxes and import images."
    _client: Any = None

    async def open(self) -> None:
        remote.check(self.config)
        self._sdk = import_sdk("daytona")
        if not hasattr(self._sdk, "v2"):
            raise ConfigError("Daytona's SDK is too old. Run `pip install 'daytona>=2.17'`.")
        with remote.faults("daytona"):
            self._client = self._sdk.AsyncDaytona(self._sdk.DaytonaConfig(otel_enabled=False))
            await self._client.v2.list(limit=1)

    async def create(self, image: str) -> LiveSandbox:
        api, memory = self._client.v2, self.config.memory_mb
        name = f"offbeat-{hashlib.sha256(image.encode()).hexdigest()[:24]}"  # imported only once
        with remote.faults("daytona"):
            imported = await api.images.pull(image, name=name, timeout=remote.START_S)
            handle = await api.create(
                imported.id,
                labels={"offbeat": "sandbox"},
                resources=self._sdk.v2.Resources(memory_mib=memory, memory_max_mib=memory),
                network_policy={"block_all": True},
                lifecycle_policy={"timeout_seconds": remote.LEASE_S, "on_timeout": "delete"},
                wait_seconds=remote.LEASE_S,
                create_timeout_seconds=remote.LEASE_S,
            )
        return await _Sandbox(self.config, handle, self._sdk.DaytonaNotFoundError).prepare()

    async def close(self) -> None:
        if self._client:
            await self._client.close()


class _Sandbox(remote.RemoteSandbox):
    def __init__(self, config: SandboxConfig, handle: Any, gone: type[Exception]) -> None:
        super().__init__(config, handle)
        self._gone = gone

    async def execute(self, script: str, stdin: bytes) -> str:
        if stdin:
            file = f"/tmp/.offbeat-{uuid.uuid4().hex}"
            await self._handle.fs.write_bytes(file, stdin)
            script = f"exec <{file}; rm {file}\n{script}"
        return (await self._handle.exec(argv=["sh", "-c", script], timeout=0)).stdout

    async def renew(self) -> None:
        await self._handle.update_lifecycle_policy(timeout_seconds=remote.LEASE_S)

    async def ask_service(self) -> None:
        with contextlib.suppress(self._gone):
            await self._handle.refresh_data()

    async def delete(self) -> None:
        await self._handle.delete()
