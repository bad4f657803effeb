"""An episode's sandbox, as user code sees it. The actor owns it, so a killed worker leaks none."""

import http.client
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from offbeat.rollout.agents.api import LLM
from offbeat.rollout.sandboxes.interface import MAX_FILE_BYTES, CommandResult, SandboxError
from offbeat.runtime.threads import in_thread


class Access(Struct, frozen=True):
    url: str
    key: str


def post(url: str, key: str, body: bytes) -> tuple[int, bytes]:
    """To our own actor, so with no proxy. The episode's deadline bounds the wait."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    try:
        headers = {"Authorization": f"Bearer {key}", "X-Read-Timeout": "inf"}
        connection.request("POST", parts.path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


class Sandbox:
    """Files last through the episode. Relative paths start in its working folder."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def run(
        self,
        command: str,
        timeout_s: float | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
    ) -> CommandResult:
        """A shell command. One that fails or passes a limit raises nothing."""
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
        """The model, as a program inside the sandbox reaches it."""
        return replace(llm, base_url=self._call("gateway_url") + urlsplit(llm.base_url).path)

    def for_async(self) -> "AsyncSandbox":
        return AsyncSandbox(self._access)

    def _call(self, verb: str, *arguments: Any) -> Any:
        url, key = f"{self._access.url}/{verb}", self._access.key
        status, body = post(url, key, msgspec.msgpack.encode(arguments))
        if status != 200:
            kind = {400: TypeError, 404: OSError}.get(status, SandboxError)
            raise kind(body.decode(errors="replace"))
        return msgspec.msgpack.decode(body)


class AsyncSandbox:
    """What an async function gets."""

    def __init__(self, access: Access) -> None:
        self._plain = Sandbox(access)

    async def run(
        self,
        command: str,
        timeout_s: float | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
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
