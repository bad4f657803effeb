"""The host's end of a sandbox on this node, whose process 1 is the supervisor in inside.py."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.rollout.sandboxes.forwarder import forward
from offbeat.rollout.sandboxes.interface import MAX_FILE_BYTES, CommandResult, SandboxError
from offbeat.runtime import reaper

SCRIPT = Path(__file__).resolve().with_name("inside.py")
GATEWAY_PORT = 28417  # far from the ports that tasks use
START_S = 120.0
STOP_S = 10.0
GRACE_S = 60.0  # beyond a command's own limit, which the supervisor holds


def arguments(config: SandboxConfig, script: str, channel: str | None = None) -> list[str]:
    """Python's arguments to run the supervisor. `channel` is a socket's path, or else stdout."""
    settings = {k: getattr(config, k) for k in ("memory_mb", "disk_mb", "processes", "output_kb")}
    # Docker's containers may share one user namespace, and have a cgroup's limit instead.
    users = None if config.kind == "docker" else str(Path("/proc/self/ns/user").readlink())
    settings |= {"channel": channel, "port": GATEWAY_PORT, "host_users": users}
    return ["-I", "-S", "-X", "utf8", script, json.dumps(settings)]


class Supervised:
    """A sandbox that is driven by requests to its supervisor. Closing the channel ends it."""

    def __init__(
        self,
        channel: socket.socket,
        destroy: Callable[[], Awaitable[None]],
        broken_from_outside: Callable[[], Awaitable[bool]],
    ) -> None:
        self.gateway_url: str | None = None
        self._channel, self._destroy = channel, destroy
        self._broken_from_outside = broken_from_outside
        self._turn = asyncio.Lock()
        self._forwarder: asyncio.Task[None] | None = None
        self._has_run = self._closed = False

    async def greet(self, gateway: Path | None) -> None:
        """Waits until the supervisor is up. Raises OSError if it never is."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        self._channel.setblocking(False)
        loop.add_reader(self._channel, ready.set)
        try:
            async with asyncio.timeout(START_S):
                await ready.wait()
        finally:
            loop.remove_reader(self._channel)
        if not (fds := socket.recv_fds(self._channel, 1, 1)[1]):
            raise ConnectionError("it exited")
        listener = socket.socket(fileno=fds[0])
        listener.set_inheritable(False)
        if gateway is None:
            return listener.close()
        self._forwarder = asyncio.create_task(forward(listener, gateway))
        self._forwarder.add_done_callback(lambda _: listener.close())
        self.gateway_url = f"http://127.0.0.1:{GATEWAY_PORT}"

    async def run(
        self, command: str, timeout_s: float, env: Mapping[str, str], stdin: str = ""
    ) -> CommandResult:
        request = {"do": "run", "command": command, "timeout_s": timeout_s, "env": dict(env)}
        try:
            reply, data = await self._ask(request, stdin.encode(errors="replace"), timeout_s)
        except TimeoutError:
            return CommandResult(124, "", "The sandbox stopped answering.", timed_out=True)
        except OSError as error:
            return CommandResult(126, "", f"The command could not run: {error}")
        parts = data[: reply["split"]], data[reply["split"] :]
        stdout, stderr = (part.decode(errors="replace") for part in parts)
        return CommandResult(reply["code"], stdout, stderr, reply["timed_out"], reply["cut"])

    async def write(self, path: str, data: bytes) -> None:
        await self._ask({"do": "write", "path": path}, data)

    async def read(self, path: str) -> bytes:
        return (await self._ask({"do": "read", "path": path, "limit": MAX_FILE_BYTES}, b""))[1]

    async def close(self) -> None:
        self._closed = True
        with self._channel, contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # also for forks of this process
        if self._forwarder:
            self._forwarder.cancel()
            await asyncio.wait([self._forwarder])
        await self._destroy()

    async def _ask(
        self, request: dict[str, Any], data: bytes, timeout_s: float = 0
    ) -> tuple[dict[str, Any], bytes]:
        async with self._turn:
            try:
                ours, theirs = socket.socketpair()
            except OSError as error:
                raise SandboxError(f"A sandbox can't be reached: {error}") from error
            try:
                with ours, theirs:
                    socket.send_fds(self._channel, [b"."], [theirs.fileno()])
                    theirs.close()
                    self._has_run |= request["do"] == "run"
                    async with asyncio.timeout(timeout_s + GRACE_S):
                        reply, data = await _exchange(ours, request, data)
            except (OSError, EOFError, ValueError) as error:
                # Once code has run, it gets the blame unless it can't be the cause.
                if self._closed or not self._has_run or await self._broken_from_outside():
                    raise SandboxError("A sandbox was ended from outside.") from error
                if isinstance(error, TimeoutError):
                    self._channel.shutdown(socket.SHUT_RDWR)
                    raise
                raise ConnectionError("what ran in the sandbox has ended it") from error
        if "error" in reply:
            raise OSError(reply["errno"], reply["error"], request.get("path"))
        return reply, data


async def _exchange(peer: socket.socket, request: dict[str, Any], data: bytes) -> tuple[Any, bytes]:
    reader, writer = await asyncio.open_unix_connection(sock=peer.dup())
    try:
        writer.write(json.dumps({**request, "size": len(data)}).encode() + b"\n" + data)
        reply = json.loads(await reader.readline())
        return reply, await reader.readexactly(reply["size"])
    finally:
        writer.transport.abort()


async def spawn(
    command: list[str], env: dict[str, str], gateway: Path | None, passes_signals: bool = False
) -> Supervised:
    """Starts a sandbox. With `passes_signals`, the command dies of the supervisor's signal."""

    async def wait(timeout_s: float) -> int | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await process.wait()
        return process.returncode

    async def destroy() -> None:
        # Closing the channel ends it. A kill would stop Apptainer from removing its own files.
        if await wait(STOP_S) is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    async def killed() -> bool:
        return not passes_signals and (await wait(1) or 0) < 0

    ours, theirs = socket.socketpair()
    with theirs, os.fdopen(os.memfd_create("errors"), "rb") as errors:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=theirs.fileno(),
                stderr=errors,
                env={**env, reaper.SPARED: "1"},
                cwd="/",
                start_new_session=True,
            )
        except BaseException:
            ours.close()
            raise
        theirs.close()
        sandbox = Supervised(ours, destroy, killed)
        try:
            await sandbox.greet(gateway)
        except BaseException as error:
            await sandbox.close()
            if not isinstance(error, OSError):
                raise
            said = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
            raise SandboxError(f"A sandbox did not start: {said or repr(error)}") from error
    return sandbox
