"""Checks a sampling request, runs it on an engine, and encodes its protobuf result."""

import asyncio
import math
import zlib
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from offbeat.rollout.engines.client import Adapter, EngineClient, Sampling
from offbeat.serving.base_model import BaseModel
from offbeat.serving.errors import Refused

MAX_SAMPLES = 1024
MAX_TOP_K = 128
MAX_STOPS = 256
_UNSERVED = (
    "topk_sample_logprobs",
    "target_prompt_logprobs",
    "prompt_alt_tokens_k",
    "record_stability_info",
)
_DETERMINISTIC = "--enable-deterministic-inference"  # without it, SGLang ignores seeds
_NO_LOGPROB = -99999.0  # with the id 0, the SDK reads it as a position that has no top tokens


@dataclass(frozen=True)
class SampleJob:
    """A checked sampling request: the sequences to sample, and the prompt tokens to score."""

    prompt: list[int]
    samplings: list[Sampling]  # one for each sequence
    scored_from: int | None  # the first prompt token that is to be scored
    top_k: int

    async def run(self, engine: EngineClient, adapter: Adapter) -> bytes:
        result = proto.SampleResponse()
        if self.scored_from:
            await self._score_prompt(engine, adapter, self.scored_from, result)
        tasks = [
            asyncio.create_task(engine.generate(self.prompt, sampling, adapter=adapter))
            for sampling in self.samplings
        ]
        try:
            completions = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        for completion in completions:
            has_stopped = completion.finish_reason == "stop"
            result.sequences.add(
                stop_reason=proto.STOP_REASON_STOP if has_stopped else proto.STOP_REASON_LENGTH,
                tokens=completion.tokens.astype("<i4").tobytes(),
                logprobs=completion.logprobs.astype("<f4").tobytes(),
            )
        result.prompt_cache_hit_tokens = min(c.cached_tokens for c in completions)
        return result.SerializeToString()

    async def _score_prompt(
        self, engine: EngineClient, adapter: Adapter, start: int, result: proto.SampleResponse
    ) -> None:
        shape = len(self.prompt), self.top_k
        logprobs = np.full(len(self.prompt), np.nan, "<f4")
        top_ids, top = np.zeros(shape, "<i4"), np.full(shape, _NO_LOGPROB, "<f4")
        if start < len(self.prompt):
            scores = await engine.score(self.prompt, start, self.top_k, adapter)
            logprobs[start:], top_ids[start:], top[start:] = scores
        result.prompt_logprobs = logprobs.tobytes()
        if self.top_k:
            table = result.topk_prompt_logprobs
            table.token_ids, table.logprobs = top_ids.tobytes(), top.tobytes()
            table.length, table.k = shape


def check_count(request: types.SampleRequest) -> None:
    if not 0 < request.num_samples <= MAX_SAMPLES:
        raise Refused(f"num_samples must be from 1 to {MAX_SAMPLES}.")


def read_job(request: types.SampleRequest, model: BaseModel) -> SampleJob:
    for option in (name for name in _UNSERVED if getattr(request, name)):
        raise Refused(f"{option} is not served.")
    prompt: list[int] = []
    for chunk in request.prompt.chunks:
        if not isinstance(chunk, types.EncodedTextChunk):
            raise Refused("Only text is served: no images or audio.")
        prompt += chunk.tokens
    model.check_input(np.array(prompt), "The prompt")
    sampling = _sampling(request.sampling_params, len(prompt), model)
    samplings = [sampling] * request.num_samples
    if (seed := request.sampling_params.seed) is not None:
        engine = model.job.config.engine
        if engine.kind == "sglang" and _DETERMINISTIC not in engine.args:
            raise Refused(f"A seed needs a server with engine.args=[{_DETERMINISTIC}].")
        seeds = (zlib.crc32(f"{seed}/{index}".encode()) >> 1 for index in range(len(samplings)))
        samplings = [replace(sampling, sampling_seed=own) for own in seeds]
    top_k, last_n = request.topk_prompt_logprobs, request.prompt_logprobs_last_n
    most = min(MAX_TOP_K, model.job.architecture.vocab_size)
    if not 0 <= top_k <= most:
        raise Refused(f"topk_prompt_logprobs must be from 0 to {most}.")
    if last_n is not None and not (request.prompt_logprobs and 0 < last_n < len(prompt)):
        raise Refused("prompt_logprobs_last_n needs prompt_logprobs, and a longer prompt.")
    start = len(prompt) - last_n if last_n else 1
    return SampleJob(prompt, samplings, start if request.prompt_logprobs or top_k else None, top_k)


def _sampling(asked: types.SamplingParams, prompt_tokens: int, model: BaseModel) -> Sampling:
    room = model.sampling_context - prompt_tokens
    max_tokens = room if asked.max_tokens is None else asked.max_tokens
    if not 0 < max_tokens <= room:
        raise Refused(
            f"max_tokens is {max_tokens}. It must be at least 1, and a prompt of {prompt_tokens} "
            f"tokens leaves {room} of the context."
        )
    if not (0 <= asked.temperature < math.inf and 0 < asked.top_p <= 1):
        raise Refused("temperature must be at least 0, and top_p above 0 and at most 1.")
    if asked.top_k < 1 and asked.top_k != -1:
        raise Refused("top_k must be at least 1, or -1 for no limit.")
    stops = [asked.stop] if isinstance(asked.stop, str) else [*(asked.stop or [])]
    texts, ids = [s for s in stops if isinstance(s, str)], [s for s in stops if isinstance(s, int)]
    if len(stops) > MAX_STOPS or not all(0 < len(text) <= MAX_STOPS for text in texts):
        raise Refused(f"stop may hold {MAX_STOPS} ids, or texts of 1 to {MAX_STOPS} characters.")
    model.check_ids(np.array(ids), "stop")
    return Sampling(
        max_tokens,
        asked.temperature,
        asked.top_p,
        stop_token_ids=ids,
        stop=texts,
        top_k=min(asked.top_k, model.job.architecture.vocab_size),
        ignore_eos=asked.stop is not None and not stops,
    )
