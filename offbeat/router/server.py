"""The HTTP server of `offbeat route serve`, which speaks OpenAI's chat API."""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from offbeat.configs.errors import ConfigError, RunError
from offbeat.output import Say
from offbeat.rollout.gateway.server import MAX_BODY_BYTES
from offbeat.router.switch import Choice, Side, Switch, is_down
from offbeat.runtime.proxies import proxy_for, without_password
from offbeat.runtime.web_server import has_key

_CONNECT_S = 5
_END = re.compile(rb'^data: ?\[DONE\]|"finish_reason": ?"', re.M)
_BROKEN = (aiohttp.ClientError, TimeoutError)
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError, web.RequestPayloadError)


@dataclass(frozen=True)
class Upstream:
    """The server of the weak or the strong model."""

    url: str  # a client's base URL
    model: str
    key: str = field(repr=False)


Upstreams = dict[Side, Upstream]


class _Down(Exception):
    """A model failed in a way that makes it worth asking the other."""


class _Limited(_Down):
    def __init__(self, retry_after: str) -> None:
        super().__init__("HTTP 429")
        self.headers = {"Retry-After": retry_after} if retry_after.isdecimal() else {}


class RouterServer:
    """Relays each chat to the model that the switch chooses, or to the other if that is down."""

    def __init__(
        self, switch: Switch, sides: Upstreams, key: str, session: aiohttp.ClientSession, say: Say
    ) -> None:
        self._switch, self._sides, self._session, self._say = switch, sides, session, say
        self._key = key

    async def handle(self, request: web.Request) -> web.StreamResponse:
        route = request.method, request.path.removeprefix("/v1")
        if route == ("GET", "/health"):
            return web.json_response({"status": "ok"})
        if not has_key(request, self._key):
            return _error(401, "The API key is wrong.")
        if route == ("GET", "/models"):
            about = {"object": "model", "created": 0, "owned_by": "offbeat"}
            models = [{"id": f"router-{name}-0.5", **about} for name in self._switch.routers]
            return web.json_response({"object": "list", "data": models})
        if route != ("POST", "/chat/completions"):
            return _error(404, "The router serves POST /v1/chat/completions and GET /v1/models.")
        try:
            body = msgspec.json.decode(await request.read(), type=dict[str, Any])
            if not isinstance(messages := body.get("messages"), list):
                return _error(400, "`messages` must be a list.")
            choice = await asyncio.to_thread(self._switch.choose, body.get("model"), messages)
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"A request may have {MAX_BODY_BYTES >> 20} MiB.")
        except _UNREADABLE as error:
            return _error(400, f"The router can't take this request: {error}")
        except ConfigError as error:
            return _error(404, str(error))
        except RunError as error:
            self._say(str(error))
            return _error(500, "The router's function failed. The server's log says why.")
        downs: list[_Down] = []
        for side in self._switch.order(choice.side):
            try:
                return await self._relay(request, body, choice, side)
            except _Down as error:
                downs.append(error)
                self._switch.failed(side)
                self._say(f"The {side} model is down: {error}")
        if limited := [down for down in downs if isinstance(down, _Limited)]:
            response = _error(429, "One model is at its rate limit, and the other can't step in.")
            response.headers.update(limited[0].headers)
            return response
        return _error(503, "Both models are down. The server's log says why.")

    async def _relay(
        self, request: web.Request, body: dict[str, Any], choice: Choice, side: Side
    ) -> web.StreamResponse:
        """Pass one model's reply on. Raises _Down only while the client has been sent nothing."""
        upstream = self._sides[side]
        proxy, sent = proxy_for(upstream.url), {"Content-Type": "application/json"}
        sent |= {"Authorization": f"Bearer {upstream.key}"} if upstream.key else {}
        async with contextlib.AsyncExitStack() as stack:
            try:
                reply = await stack.enter_async_context(
                    self._session.post(
                        f"{upstream.url.rstrip('/')}/chat/completions",
                        data=msgspec.json.encode(body | {"model": upstream.model}),
                        headers=sent,
                        allow_redirects=False,
                        proxy=proxy,
                    )
                )
                if reply.status == 429:
                    raise _Limited(reply.headers.get("Retry-After", ""))
                if is_down(reply.status):
                    raise _Down(f"HTTP {reply.status}")
                streams = reply.status == 200 and reply.content_type == "text/event-stream"
                start = await (reply.content.readany() if streams else reply.read())
            except _BROKEN as error:
                cause = without_password(str(error), proxy)
                raise _Down(f"{type(error).__name__}: {cause}") from None
            if reply.status == 200 and not start:
                raise _Down("its reply is empty")
            if reply.status in (401, 403) or 300 <= reply.status < 400:  # which may quote our key
                return _error(502, f"The {side} model answers the router with HTTP {reply.status}.")
            headers = {
                "Content-Type": reply.content_type,
                "X-Offbeat-Side": side,
                "X-Offbeat-Score": f"{choice.score:.6f}",
                "X-Offbeat-Fallback": str(side != choice.side).lower(),
            }
            if not streams:
                return web.Response(body=start, status=reply.status, headers=headers)
            response = web.StreamResponse(headers=headers | {"Cache-Control": "no-cache"})
            with contextlib.suppress(ConnectionError):  # the client's
                await response.prepare(request)
                await self._stream(reply, start, response, side)
            return response

    async def _stream(
        self, reply: aiohttp.ClientResponse, chunk: bytes, response: web.StreamResponse, side: Side
    ) -> None:
        """Pass a stream on in whole lines, so that an error event can follow whatever came."""
        pending, has_ended, cause = bytearray(), False, "it hung up"
        while chunk:
            pending += chunk
            if b"\n" in chunk:
                lines = bytes(pending[: pending.rfind(b"\n") + 1])
                has_ended = has_ended or bool(_END.search(lines))
                await response.write(lines)
                del pending[: len(lines)]
            try:
                chunk = await reply.content.readany()
            except _BROKEN as error:
                chunk, cause = b"", f"{type(error).__name__}: {error}"
        if not (has_ended or _END.search(pending)):
            self._switch.failed(side)
            self._say(f"The {side} model broke off: {cause}")
            problem = msgspec.json.encode(_problem(502, f"The {side} model broke off."))
            pending = bytearray(b"\ndata: %b\n\n" % problem)
        await response.write_eof(bytes(pending))


def upstream_session(timeout_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # uvicorn hangs up after 5
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=timeout_s),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _problem(status: int, message: str) -> dict[str, Any]:
    kind = "api_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "code": None, "param": None}}


def _error(status: int, message: str) -> web.Response:
    return web.json_response(_problem(status, message), status=status)
