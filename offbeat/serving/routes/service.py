"""Routes that describe the server, manage sessions, and fetch or cancel futures."""

from typing import Any

from aiohttp import web
from tinker import types

from offbeat.serving.errors import NotFound
from offbeat.serving.routes.common import API, STATE, as_texts, read, read_plain, reply

routes = web.RouteTableDef()

_POLL_S = 30  # the SDK gives a poll 45


@routes.get(f"{API}/healthz")
async def health(request: web.Request) -> web.Response:
    return reply({"status": "ok"})


@routes.get(f"{API}/get_server_capabilities")
async def capabilities(request: web.Request) -> web.Response:
    base = request.app[STATE].base
    model = {"model_name": base.name, "max_context_length": base.sampling_context}
    return reply({"supported_models": [model | {"trainable": True, "sampleable": True}]})


@routes.post(f"{API}/client/config")
async def client_config(request: web.Request) -> web.Response:
    return reply({"parallel_fwdbwd_chunks": False})  # or else a batch's first chunk comes last


@routes.post(f"{API}/client/dynamic_config")
async def client_dynamic_config(request: web.Request) -> web.Response:
    return reply({"sample_cancel_enabled": True})


@routes.post(f"{API}/telemetry")
async def drop_telemetry(request: web.Request) -> web.Response:
    return reply({"status": "accepted"})


@routes.post(f"{API}/create_session")
async def create_session(request: web.Request) -> web.Response:
    asked = await read(request, types.CreateSessionRequest)
    session = request.app[STATE].sessions.open(asked.user_metadata, asked.display_name)
    warning = "This server has no projects, so project_id has no effect."
    return reply({"session_id": session.id, "warning_message": asked.project_id and warning})


@routes.post(f"{API}/session_heartbeat")
async def heartbeat(request: web.Request) -> web.Response:
    asked = await read(request, types.SessionHeartbeatRequest)
    try:
        request.app[STATE].sessions.of(asked.session_id)
    except NotFound as error:
        return reply({"detail": str(error)}, 410)  # after which the SDK sends no more
    return reply({})


@routes.post(API + "/sessions/{id}/finish")
async def finish_session(request: web.Request) -> web.Response:
    state = request.app[STATE]
    if session := state.sessions.live.get(request.match_info["id"]):
        state.end(session)
    return reply({})


@routes.get(API + "/sessions/{id}")
async def describe_session(request: web.Request) -> web.Response:
    session = request.app[STATE].sessions.of(request.match_info["id"])
    ids = {"training_run_ids": list(session.models), "sampler_ids": list(session.samplers)}
    metadata = as_texts(session.user_metadata)
    return reply(ids | {"user_metadata": metadata, "display_name": session.display_name})


@routes.post(f"{API}/retrieve_future")
async def retrieve_future(request: web.Request) -> web.Response:
    request_id = (await read(request, types.FutureRetrieveRequest)).request_id
    result = await request.app[STATE].futures.result(request_id, _POLL_S)
    if result is None:
        return reply({"type": "try_again", "request_id": request_id, "queue_state": "active"}, 408)
    return reply(result)


@routes.post(f"{API}/cancel_future")
async def cancel_future(request: web.Request) -> web.Response:
    """Cancel a sampling request. No other kind can be cancelled."""
    state = request.app[STATE]
    request_id = str((await read_plain(request, dict[str, Any])).get("request_id"))
    if request_id in state.sessions.of(request_id).open_samples:
        state.futures.cancel(request_id)
    return reply({})
