"""Routes that make a sampler and sample from it."""

import secrets
from pathlib import Path

from aiohttp import web
from tinker import types

from offbeat.serving import encryption, sampling
from offbeat.serving.errors import NotFound, Refused
from offbeat.serving.futures import Payload
from offbeat.serving.routes.common import API, STATE, read, reply
from offbeat.serving.sessions import AdapterCopy, ApiSession, Sampler
from offbeat.serving.state import ServerState

routes = web.RouteTableDef()


@routes.post(f"{API}/create_sampling_session")
async def create_sampler(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read(request, types.CreateSamplingSessionRequest)
    session, sampler = state.sessions.of(asked.session_id), Sampler()
    state.base.check_name(asked.base_model)
    if asked.model_path is not None:
        saved = state.store.find(asked.model_path)
        encryption.check_plain(saved)
        state.base.check_adapter(saved.entry.spec)
        sampler = Sampler(asked.model_path, saved.folder)
    sampler_id = session.sampler_id(asked.sampling_session_seq_id)
    session.samplers.setdefault(sampler_id, sampler)
    return reply({"sampling_session_id": sampler_id})


@routes.get(API + "/samplers/{id}")
async def describe_sampler(request: web.Request) -> web.Response:
    state, sampler_id = request.app[STATE], request.match_info["id"]
    path = state.sessions.of(sampler_id).sampler(sampler_id).path
    return reply({"sampler_id": sampler_id, "base_model": state.base.name, "model_path": path})


@routes.post(f"{API}/asample")
async def sample(request: web.Request) -> web.Response:
    state, asked = request.app[STATE], await read(request, types.SampleRequest)
    if not (sampler_id := asked.sampling_session_id) or asked.base_model or asked.model_path:
        raise Refused("Name the weights by a sampling_session_id alone.")
    session = state.sessions.of(sampler_id)
    sampling.check_count(asked)
    request_id = f"{sampler_id}:{secrets.token_hex(8) if asked.seq_id is None else asked.seq_id}"

    async def work() -> Payload:
        job = sampling.read_job(asked, state.base)
        weights = _weights(state, session, sampler_id)  # held, so that a snapshot's folder stays
        folder = weights.folder if isinstance(weights, AdapterCopy) else weights
        return await state.engines.run(folder, asked.num_samples, job.run)

    task = state.futures.submit(request_id, work, request.content.total_bytes)
    session.open_samples.add(request_id)
    task.add_done_callback(lambda _: session.open_samples.discard(request_id))
    sequence_ids = [f"{request_id}:{index}" for index in range(asked.num_samples)]
    return reply({"request_id": request_id, "sample_sequence_ids": sequence_ids})


def _weights(state: ServerState, session: ApiSession, sampler_id: str) -> AdapterCopy | Path | None:
    sampler = session.sampler(sampler_id)
    if sampler.path and state.store.find(sampler.path).folder != sampler.folder:
        raise NotFound(f"{sampler.path} was replaced after this sampler was made.")
    if sampler.follows:
        return sampler.follows.inflight
    if not sampler.has_snapshot:
        return sampler.folder
    if sampler_id not in session.snapshots:
        raise NotFound(
            f"A session keeps the serve.max_snapshots={state.base.job.config.serve.max_snapshots} "
            "unnamed samplers that it used last, and this one is older. To keep weights for "
            "longer, name them with save_weights_for_sampler."
        )
    session.snapshots.move_to_end(sampler_id)
    return session.snapshots[sampler_id]
