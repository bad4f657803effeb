"""Puts all routes behind the API key. No error is sent as a 5xx, which the SDK would retry."""

import logging
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

from offbeat.serving.errors import Refused
from offbeat.serving.routes import archive, sampling, service, training
from offbeat.serving.routes.common import STATE, reply
from offbeat.serving.state import ServerState

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 << 20  # the SDK splits a batch at 5 MB


def make_app(state: ServerState, api_key: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-API-Key", "").encode(errors="replace")
        is_signed = request.match_info.handler is archive.download
        if not (is_signed or secrets.compare_digest(given, api_key.encode())):
            return reply({"detail": "Set TINKER_API_KEY to this server's key."}, 401)
        try:
            return await handler(request)
        except Refused as error:
            return reply({"detail": str(error)}, error.status)
        except web.HTTPRequestEntityTooLarge:
            return reply({"detail": f"The request is over {MAX_BODY_BYTES >> 20} MiB."}, 413)
        except web.RequestPayloadError as error:
            return reply({"detail": f"The body can't be read: {error}"}, 400)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            return reply({"detail": f"{request.method} {request.path!r:.200} is not served."}, 404)
        except Exception as error:
            log.exception("%s %r failed.", request.method, request.path)
            return reply({"detail": f"The server could not do this: {error!r}"}, 422)

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[guard])
    app[STATE] = state
    for module in (service, training, sampling, archive):
        app.add_routes(module.routes)
    return app
