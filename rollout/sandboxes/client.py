"""An episode's sandbox, as the user's code sees it.

Each method is an HTTP call to the actor. The actor owns the sandbox, so a killed worker leaks none.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from offbeat.rollout.api import LLM
from offbeat.rollout.gateway.client import post
from offbeat.rollout.sandboxes.interface import MAX_FILE_BYTES, CommandResult, SandboxError
from offbeat.runtime.threads import in_thread

Variables = Mapping[str, str] | None


class SandboxAccess(Struct, frozen=True):
    """The URL of an actor's sandbox service, and the key to one episode's sandbox."""

    url: str
    key: str


class Sandbox:
    """An episode's sandbox. Its files persist, and relative paths start in its working folder."""

    def __init__(self, access: SandboxAccess) -> None:
        self._access = access

    def run(
        self, command: str, timeout_s: float | None = None, env: Variables = None, stdin: str = ""
    ) -> CommandResult:
        """Runs a shell command. A failure or an exceeded limit shows in the result only."""
        result = self._call("run", command, timeout_s, dict(env or {}), stdin)
        return msgspec.convert(result, CommandResult)

    def write(self, path: str, data: str | bytes) -> None:
        raw = data.encode() if isinstance(data, str) else data
        if len(raw) > MAX_FILE_BYTES:
            raise OSError(f"{path} is above the limit of {MAX_FILE_BYTES >> 20} MiB.")
        self._call("write", str(path), raw)

    def read(self, path: str) -> str:
        return self.read_bytes(path).decode(errors="replace")

    def read_bytes(self, path: str) -> bytes:
        return self._call("read", str(path))

    def llm(self, llm: LLM) -> LLM:
        """The model's address, as a program inside the sandbox reaches it."""
        return replace(llm, base_url=self._call("gateway_url") + urlsplit(llm.base_url).path)

    def for_async(self) -> "AsyncSandbox":
        return AsyncSandbox(self._access)

    def _call(self, operation: str, *arguments: Any) -> Any:
        url, key = f"{self._access.url}/{operation}", self._access.key
        status, body = post(url, key, msgspec.msgpack.encode(arguments))
        if status != 200:
            kind = {400: TypeError, 404: OSError}.get(status, SandboxError)
            raise kind(body.decode(errors="replace"))
        return msgspec.msgpack.decode(body)


class AsyncSandbox:
    """The `Sandbox` that an async function gets, with the same methods as coroutines."""

    def __init__(self, access: SandboxAccess) -> None:
        self._plain = Sandbox(access)

    async def run(
        self, command: str, timeout_s: float | None = None, env: Variables = None, stdin: str = ""
    ) -> CommandResult:
        return await in_thread(self._plain.run, command, timeout_s, env, stdin)

    async def write(self, path: str, data: str | bytes) -> None:
        await in_thread(self._plain.write, path, data)

    async def read(self, path: str) -> str:
        return await in_thread(self._plain.read, path)

    async def read_bytes(self, path: str) -> bytes:
        return await in_thread(self._plain.read_bytes, path)

    async def llm(self, llm: LLM) -> LLM:
        return await in_thread(self._plain.llm, llm)
