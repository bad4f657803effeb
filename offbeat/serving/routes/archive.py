"""Routes that list models and checkpoints, and that download or delete checkpoints."""

import hmac
import secrets
import time
from datetime import UTC, datetime
from typing import Any, TypeVar

from aiohttp import web

from offbeat.configs.sections.lora import ATTENTION, MLP
from offbeat.serving.errors import NotFound, Refused
from offbeat.serving.routes.common import API, STATE, as_texts, read_plain, reply
from offbeat.serving.state import ServerState
from offbeat.serving.store import IndexEntry

T = TypeVar("T")

routes = web.RouteTableDef()

FILES = "/files"  # a signature stands in for the API key here, since downloads send no header
_CHECKPOINT = API + "/training_runs/{id}/checkpoints/{kind}/{name}"
_TYPES = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
_LINK_S = 3600
_SIGNING_KEY = secrets.token_bytes(32)


@routes.get(f"{API}/sessions")
async def list_sessions(request: web.Request) -> web.Response:
    return reply({"sessions": _page(request, [*reversed(request.app[STATE].sessions.live)])[0]})


@routes.get(f"{API}/training_runs")
async def list_runs(request: web.Request) -> web.Response:
    runs = sorted(_runs(request.app[STATE]).values(), key=lambda run: run["last_request_time"])
    page, cursor = _page(request, runs[::-1])
    return reply({"training_runs": page, "cursor": cursor})


@routes.get(API + "/training_runs/{id}")
async def describe_run(request: web.Request) -> web.Response:
    return reply(_run(request))


@routes.get(API + "/training_runs/{id}/checkpoints")
async def list_run_checkpoints(request: web.Request) -> web.Response:
    state, model_id = request.app[STATE], request.match_info["id"]
    entries = [saved.entry for saved in state.store.all() if saved.entry.model_id == model_id]
    if not entries:
        _run(request)  # to tell an unknown model from one that has saved nothing
    return reply({"checkpoints": [_checkpoint(state, entry) for entry in entries]})


@routes.get(f"{API}/checkpoints")
async def list_checkpoints(request: web.Request) -> web.Response:
    state = request.app[STATE]
    page, cursor = _page(request, state.store.all())
    return reply({"checkpoints": [_checkpoint(state, s.entry) for s in page], "cursor": cursor})


@routes.post(f"{API}/weights_info")
async def describe_weights(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read_plain(request, dict[str, str])
    spec = state.store.find(asked.get("tinker_path", "")).entry.spec
    adapted = spec.projections
    parts = {"train_attn": ATTENTION[0] in adapted, "train_mlp": MLP[0] in adapted}
    lora = {"is_lora": True, "lora_rank": spec.rank, "train_unembed": spec.has_head}
    return reply({"base_model": state.base.name} | lora | parts)


@routes.delete(_CHECKPOINT)
async def delete_checkpoint(request: web.Request) -> web.Response:
    await request.app[STATE].store.delete(_path(request))
    return reply({})


@routes.put(f"{_CHECKPOINT}/ttl")
async def set_ttl(request: web.Request) -> web.Response:
    asked = await read_plain(request, dict[str, int | None])
    request.app[STATE].store.set_ttl(_path(request), asked.get("ttl_seconds"))
    return reply({})


@routes.get(f"{_CHECKPOINT}/external_weights_urls")
async def sign_links(request: web.Request) -> web.Response:
    saved, until = request.app[STATE].store.find(_path(request)), int(time.time()) + _LINK_S
    origin = request.url.origin()
    if request.headers.get("X-Forwarded-Proto") == "https":
        origin = origin.with_scheme("https")
    urls = {}
    for file in saved.files():
        query = {"path": saved.entry.path, "until": str(until)}
        query["signature"] = _signature(file.name, query["path"], query["until"])
        urls[file.name] = str(origin.with_path(f"{FILES}/{file.name}").with_query(query))
    return reply({"urls": urls, "expires": datetime.fromtimestamp(until, UTC)})


@routes.get(FILES + "/{file}")
async def download(request: web.Request) -> web.StreamResponse:
    name = request.match_info["file"]
    path, until, given = (request.query.get(key, "") for key in ("path", "until", "signature"))
    is_signed = hmac.compare_digest(given.encode(), _signature(name, path, until).encode())
    if not is_signed or int(until) < time.time():
        return reply({"detail": "The link is wrong, or it has expired."}, 403)
    return web.FileResponse(request.app[STATE].store.find(path).folder / name)


def _signature(*parts: str) -> str:
    return hmac.new(_SIGNING_KEY, ascii(parts).encode(), "sha256").hexdigest()


def _path(request: web.Request) -> str:
    return "tinker://{id}/{kind}/{name}".format_map(request.match_info)


def _page(request: web.Request, items: list[T]) -> tuple[list[T], dict[str, int]]:
    given = [request.query.get("offset", "0"), request.query.get("limit", "100")]
    if not all(text.isdecimal() and len(text) < 10 for text in given):
        raise Refused("offset and limit must be whole numbers, from 0.")
    if "project_id" in request.query:
        raise Refused("This server has no projects. Leave out project_id.")
    offset, limit = map(int, given)
    cursor = {"offset": offset, "limit": limit, "total_count": len(items)}
    return items[offset : offset + limit], cursor


def _checkpoint(state: ServerState, entry: IndexEntry) -> dict[str, Any]:
    return {
        "checkpoint_id": f"{entry.kind}/{entry.name}",
        "checkpoint_type": _TYPES[entry.kind],
        "tinker_path": entry.path,
        "time": entry.time,
        "size_bytes": entry.size_bytes,
        "user_metadata": entry.user_metadata,
        "expires_at": entry.expires_at,
        "base_model": state.base.name,
    }


def _run(request: web.Request) -> dict[str, Any]:
    if not (run := _runs(request.app[STATE]).get(request.match_info["id"])):
        raise NotFound(f"There is no training run {request.match_info['id']!r:.200}.")
    return run


def _runs(state: ServerState) -> dict[str, dict[str, Any]]:
    """Describe each model that is live or has a checkpoint. The API calls these training runs."""
    runs: dict[str, dict[str, Any]] = {}

    def note(model_id: str, rank: int, metadata: Any, used_at: datetime) -> dict[str, Any]:
        run = runs.setdefault(model_id, {"training_run_id": model_id, "model_owner": "offbeat"})
        run |= {"base_model": state.base.name, "is_lora": True, "lora_rank": rank}
        run |= {"user_metadata": as_texts(metadata), "last_request_time": used_at}
        return run

    latest = {"weights": "last_checkpoint", "sampler_weights": "last_sampler_checkpoint"}
    for entry in (saved.entry for saved in reversed(state.store.all())):
        run = note(entry.model_id, entry.spec.rank, entry.model_metadata, entry.time)
        if entry.kind in latest:
            run[latest[entry.kind]] = _checkpoint(state, entry)
    for model in (m for session in state.sessions.live.values() for m in session.models.values()):
        note(model.id, model.spec.rank, model.user_metadata, model.used_at)
    return runs
