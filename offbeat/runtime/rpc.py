"""Calls between roles: HTTP with MessagePack bodies, arrays as binary, and the run's token."""

import copy
import functools
import logging
import secrets
import socket
import traceback
import typing
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import aiohttp
import msgspec
import numpy as np
from aiohttp import web
from msgspec import Struct

from offbeat.configs.errors import ConfigError, DataError, EngineError, RunError
from offbeat.runtime.web_server import has_key, serve_app

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 1 << 30
# These reach the caller as they are. The first that fits counts.
_DELIBERATE = {kind.__name__: kind for kind in (ConfigError, DataError, EngineError, RunError)}

P = ParamSpec("P")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])


class Unreachable(RunError):
    """The peer could not be reached."""


class Crashed(RunError):
    """The peer's method raised an error that nobody expected."""


class Address(Struct, frozen=True):
    """Where a role serves its calls."""

    name: str
    host: str  # for messages
    url: str

    def __str__(self) -> str:
        return f"{self.name} on {self.host}"


def new_token() -> str:
    return secrets.token_hex(16)


def remote(method: Method) -> Method:
    """Let peers call this method. Its annotations say how to decode arguments and result."""
    method.__dict__["remote"] = True
    return method


def _pack_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        raise NotImplementedError(f"{type(value)} can't be sent")
    return value.dtype.str, value.shape, value.tobytes()


def _unpack_array(kind: type, value: Any) -> np.ndarray:
    dtype, shape, data = value
    return np.frombuffer(data, dtype).reshape(shape)


encode = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode


def decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array).decode


@functools.cache
def _decoders(method: Callable[..., Any]) -> tuple[Callable[[bytes], Any], Callable[[bytes], Any]]:
    hints = typing.get_type_hints(method)
    result = hints.pop("return")
    arguments = tuple.__class_getitem__(tuple(hints.values()))
    return decoder(arguments), decoder(result)


async def serve(service: object, listener: socket.socket, token: str) -> web.AppRunner:
    """Serve the `remote` methods of an object and of its parts, to callers with the token."""

    async def handle(request: web.Request) -> web.Response:
        if not has_key(request, token):
            return web.Response(status=401)
        part, _, name = request.match_info["path"].rpartition("/")
        try:
            target = service.part(part) if part and hasattr(service, "part") else service
            method: Any = getattr(type(target), name, None)
            if not hasattr(method, "remote"):
                return web.Response(status=404)
            arguments = _decoders(method)[0](await request.read())
            return web.Response(body=encode(await method(target, *arguments)))
        except Exception as error:
            log.exception("%s failed", name)
            kind = next((key for key, cls in _DELIBERATE.items() if isinstance(error, cls)), None)
            message = str(error) if kind else traceback.format_exc()
            return web.Response(status=500, body=encode([kind, message]))

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.router.add_post("/{path:.+}", handle)
    return await serve_app(app, listener)


class Peer:
    """Calls another process's service. A call has no deadline: its ProcessHandle pings the peer."""

    def __init__(self, session: aiohttp.ClientSession, address: Address, token: str) -> None:
        self.address = address
        self._session, self._headers = session, {"Authorization": f"Bearer {token}"}
        self._url = address.url

    def part(self, name: str) -> "Peer":
        """A peer whose calls go to the object that the remote service's `part(name)` gives."""
        peer = copy.copy(self)
        peer._url = f"{self.address.url}/{name}"
        return peer

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        assert not kwargs, "arguments travel by position"
        url = f"{self._url}/{method.__name__}"
        try:
            async with self._session.post(url, data=encode(args), headers=self._headers) as reply:
                body = await reply.read()
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self.address} has gone: {error}") from None
        if reply.status == 200:
            return _decoders(method)[1](body)
        if reply.status != 500:
            raise RunError(f"{self.address} refused {method.__name__} with HTTP {reply.status}.")
        kind, message = msgspec.msgpack.decode(body)
        if kind not in (None, RunError.__name__):
            raise _DELIBERATE[kind](message)
        raise (RunError if kind else Crashed)(
            f"{self.address} failed in {method.__name__}: {message}"
        )
