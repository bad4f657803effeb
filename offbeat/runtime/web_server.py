"""Start an HTTP server, and check a request's key."""

import secrets
import socket

from aiohttp import web


async def serve_app(app: web.Application, *listeners: socket.socket) -> web.AppRunner:
    """Serve an app on bound sockets. A client that hangs up cancels its handler."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    for listener in listeners:
        await web.SockSite(runner, listener, backlog=4096).start()
    return runner


def has_key(request: web.Request, key: str) -> bool:
    given, wanted = request.headers.get("Authorization", ""), f"Bearer {key}"
    return secrets.compare_digest(given.encode(errors="replace"), wanted.encode(errors="replace"))
