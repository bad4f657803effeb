"""Routes that make a model, train it and save it."""

import math
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from tinker import types

from offbeat.serving import batches, encryption
from offbeat.serving.errors import NotFound, Refused
from offbeat.serving.futures import Payload
from offbeat.serving.routes.common import API, STATE, read, reply
from offbeat.serving.sessions import AdapterCopy, ApiSession, ClientModel, Sampler
from offbeat.serving.state import ServerState
from offbeat.serving.store import IndexEntry, SaveKind, expiry
from offbeat.trainer.megatron.tenants.records import AdamStep

Act = Callable[[ApiSession, ClientModel], Awaitable[Payload]]
routes = web.RouteTableDef()


@routes.post(f"{API}/create_model")
async def create_model(request: web.Request) -> web.Response:
    return _new_model(request.app[STATE], await read(request, types.CreateModelRequest))


@routes.post(f"{API}/load_weights")
async def load_weights(request: web.Request) -> web.Response:
    return _new_model(request.app[STATE], await read(request, types.LoadWeightsRequest))


def _new_model(
    state: ServerState, asked: types.CreateModelRequest | types.LoadWeightsRequest
) -> web.Response:
    """Add a model to its session, with a fresh adapter or that of a checkpoint."""
    session = state.sessions.of(asked.session_id)
    model_id = session.model_id(asked.model_seq_id)

    async def work() -> Payload:
        state.base.check_name(asked.base_model)
        if asked.optimizer_config and asked.optimizer_config.type != "adamw":
            raise Refused(f"The optimizer {asked.optimizer_config.type!r:.100} is not served.")
        if isinstance(asked, types.CreateModelRequest):
            spec, folder, with_optimizer = state.base.new_adapter(asked.lora_config), None, False
        else:
            saved = state.store.find(asked.path)
            if asked.optimizer and saved.entry.kind != "weights":
                raise Refused(f"{asked.path} has no optimizer. Only save_state writes that.")
            encryption.check_plain(saved)
            spec, folder, with_optimizer = saved.entry.spec, saved.folder, asked.optimizer
            state.base.check_adapter(spec)
        model = ClientModel(model_id, spec, asked.user_metadata)
        await state.tenants.add(model, folder, with_optimizer)
        if session.id not in state.sessions.live:
            await state.tenants.drop(model)
            raise NotFound("The session has ended meanwhile.")
        session.models[model_id] = model
        return {"model_id": model_id, "path": getattr(asked, "path", None), "type": asked.type}

    state.futures.submit(model_id, work)
    return reply({"request_id": model_id, "model_id": model_id})


@routes.post(f"{API}/get_info")
async def get_info(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read(request, types.GetInfoRequest)
    model, name = state.sessions.of(asked.model_id).model(asked.model_id), state.base.name
    arch = state.base.job.architecture.model_type
    data = {"arch": arch, "model_name": name, "tokenizer_id": name}
    lora = {"is_lora": True, "lora_rank": model.spec.rank}
    return reply({"model_id": model.id, "model_name": name, "model_data": data} | lora)


def _enqueue(request: web.Request, asked: Any, act: Act) -> web.Response:
    """Queue `act` by its seq_id. Further checks go in `act`, so a refusal uses its number up."""
    state = request.app[STATE]
    session = state.sessions.of(asked.model_id)
    model = session.model(asked.model_id)
    if not asked.seq_id or asked.seq_id < 1:
        raise Refused("The request needs a seq_id, which counts a model's requests from 1.")

    async def work() -> Payload:
        async with model.order.turn(asked.seq_id):
            model.used_at = datetime.now(UTC)
            return await act(session, model)

    request_id = f"{model.id}:{asked.seq_id}"
    state.futures.submit(request_id, work, request.content.total_bytes)
    return reply({"request_id": request_id, "model_id": model.id})


@routes.post(f"{API}/forward_backward")
async def forward_backward(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], batches.parse(await request.read())

    async def act(session: ApiSession, model: ClientModel) -> Payload:
        loss, data = batches.read_loss(asked), batches.read_data(asked, state.base)
        scored = await state.tenants.run(model, data, loss, asked.forward_only)
        return batches.write_result(asked, scored)

    return _enqueue(request, asked, act)


@routes.post(f"{API}/optim_step")
async def optim_step(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read(request, types.OptimStepRequest)

    async def act(session: ApiSession, model: ClientModel) -> Payload:
        norm = await state.tenants.step(model, _adam_step(asked.optim_params))
        if not math.isfinite(norm):
            raise Refused("The gradient was not finite. It is dropped, and no weight has changed.")
        return {"metrics": {"grad_norm": norm}}

    return _enqueue(request, asked, act)


def _adam_step(asked: object) -> AdamStep:
    if not isinstance(asked, types.AdamParams):
        raise Refused("Only AdamParams are served.")
    for name, value in asked.model_dump().items():
        least, below = 1e-30 * (name == "eps"), 1 if name.startswith("beta") else 1e6
        if not least <= value < below:
            raise Refused(f"{name} is {value}. It must be at least {least:g} and below {below:g}.")
    betas = asked.beta1, asked.beta2
    return AdamStep(asked.learning_rate, betas, asked.eps, asked.weight_decay, asked.grad_clip_norm)


@routes.post(f"{API}/save_weights")
async def save_state(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read(request, types.SaveWeightsRequest)
    return _enqueue(request, asked, lambda _, model: _save(state, model, "weights", asked))


@routes.post(f"{API}/save_weights_external")
async def save_external(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read(request, types.SaveWeightsExternalRequest)
    return _enqueue(request, asked, lambda _, model: _save(state, model, "external_weights", asked))


@routes.post(f"{API}/save_weights_for_sampler")
async def save_for_sampler(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read(request, types.SaveWeightsForSamplerRequest)

    async def act(session: ApiSession, model: ClientModel) -> Payload:
        if asked.path is not None and asked.kind == "snapshot":
            return await _save(state, model, "sampler_weights", asked)
        if asked.path is not None or asked.sampling_session_seq_id is None:
            raise Refused("Give a path for a checkpoint, or else a sampling_session_seq_id.")
        snapshot = AdapterCopy(state.base.job.folder.scratch)
        await state.tenants.write(model, snapshot.folder, with_optimizer=False)
        sampler_id = session.sampler_id(asked.sampling_session_seq_id)
        if asked.kind == "inflight":
            model.inflight, session.samplers[sampler_id] = snapshot, Sampler(follows=model)
        else:
            session.samplers[sampler_id] = Sampler(has_snapshot=True)
            session.snapshots[sampler_id] = snapshot
            if len(session.snapshots) > state.base.job.config.serve.max_snapshots:
                session.snapshots.popitem(last=False)
        return {"sampling_session_id": sampler_id, "type": asked.type}

    return _enqueue(request, asked, act)


async def _save(state: ServerState, model: ClientModel, kind: SaveKind, asked: Any) -> Payload:
    """Write a named checkpoint, for any of the three requests to save."""
    recipients = encryption.read_recipients(getattr(asked, "age_encryption_recipients", None))
    entry = IndexEntry(
        model.id,
        kind,
        asked.path or "",
        model.spec,
        model.user_metadata,
        getattr(asked, "user_metadata", None),
        datetime.now(UTC),
        expiry(asked.ttl_seconds),
    )
    async with state.store.saving(entry, getattr(asked, "overwrite", False)) as folder:
        await state.tenants.write(model, folder, with_optimizer=kind == "weights")
        await encryption.encrypt(folder, recipients)
    return {"path": entry.path, "type": asked.type}
