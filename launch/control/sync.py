"""Bring every engine to the learner's weights, all or nothing, and prove it by checksum."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass

from offbeat.configs.errors import ConfigError, RunError
from offbeat.launch.control.learners import Learners
from offbeat.launch.model_files import BYTES_PER_ELEMENT
from offbeat.launch.preflight import Job
from offbeat.launch.roles.learner import LearnerService, Sent, Verify
from offbeat.rollout.engines.client import EngineClient, RequestFailed
from offbeat.weight_sync.buckets import Shapes, in_buckets
from offbeat.weight_sync.engine_layout import EngineLayout

_BUCKET_MB = {"cpu": 64, "cuda": 512}
_LEAVE_TIMEOUT_S = 3
_DTYPE_NAMES = {"float": "float32", "auto": "bfloat16"}  # other spellings that SGLang takes


@dataclass(frozen=True)
class _Stage:
    """The sync group of one pipeline stage."""

    name: str
    address: tuple[str, int]
    buckets: list[Shapes]


class WeightSync:
    def __init__(self, job: Job, learners: Learners, engines: list[EngineClient]) -> None:
        self._job, self._learners, self._engines = job, learners, engines
        self._config = job.config.sync
        megabytes = self._config.bucket_mb or _BUCKET_MB[job.placement.device]
        self._bucket_elements = int(megabytes * 2**20 / BYTES_PER_ELEMENT[job.dtype])
        self._layouts: list[EngineLayout] = []
        self._stages: list[_Stage] = []
        self._syncs = 0

    async def open(self, host: str) -> None:
        self._layouts = await asyncio.gather(*map(self._take_over, self._engines))
        if self._job.placement.transport != "broadcast":
            return
        for sender in self._learners.senders:
            name = f"offbeat-{secrets.token_hex(8)}"
            size = self._ranks_before(len(self._engines))
            address, shapes = await sender.call(LearnerService.open_sender, name, size, host)
            buckets = in_buckets(shapes.items(), lambda shape: shape, self._bucket_elements)
            self._stages.append(_Stage(name, address, list(buckets)))

    async def publish(self, version: int) -> None:
        """If this raises, the engines stay paused, so none serves half an update."""
        # The first sync may equal what an engine loaded itself, so the second is checked whole too.
        every = 1 if self._syncs < 2 else self._config.verify_every
        verify = Verify(list(dict.fromkeys(self._layouts)), self._syncs, every)
        sent = await (self._broadcast if self._stages else self._through_disk)(version, verify)
        await asyncio.gather(
            *(self._verify(index, verify, sent) for index in range(len(self._engines)))
        )
        await asyncio.gather(*(engine.resume() for engine in self._engines))
        self._syncs += 1

    async def close(self) -> None:
        """Servers that we did not start outlive the run, so they leave its groups."""
        if self._job.config.engine.urls:
            leaving = (e.leave_group(stage.name) for e in self._engines for stage in self._stages)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LEAVE_TIMEOUT_S):
                    await asyncio.gather(*leaving, return_exceptions=True)

    async def _take_over(self, engine: EngineClient) -> EngineLayout:
        """Check that the engine suits this run, and pause it."""
        job, info = self._job, await engine.server_info()
        where = f"{engine.name} at {engine.endpoint.url}"
        if _DTYPE_NAMES.get(info["dtype"], info["dtype"]) != job.dtype or info.get("quantization"):
            raise ConfigError(f"{where} must be started with --dtype {job.dtype}, unquantised.")
        if info.get("dp_size", 1) > 1 or info.get("pp_size", 1) > 1:
            raise ConfigError(
                f"{where} has --dp-size or --pp-size. Start separate servers instead."
            )
        if job.placement.transport == "broadcast" and info["device"] != job.placement.device:
            raise ConfigError(
                f"{where} runs on {info['device']} and the learner on {job.placement.device}, "
                "so they can't share a group. Set sync.transport=disk."
            )
        if info["device"] == "cpu" and job.architecture.num_key_value_heads % info["tp_size"]:
            raise ConfigError(f"On a CPU, the TP size of {where} must divide the key-value heads.")
        assert job.dataset is not None
        if (room := info["max_total_num_tokens"]) <= job.dataset.longest_episode:
            raise ConfigError(
                f"{where} can cache {room} tokens, and an episode may need "
                f"{job.dataset.longest_episode}. Raise its --max-total-tokens (see engine.args), "
                "or lower rollout.max_new_tokens."
            )
        # An earlier run may have left requests, or an update that it never ended.
        await engine.pause("abort")
        with contextlib.suppress(RequestFailed):
            await engine.end_update()
        return EngineLayout.of(info)

    def _ranks_before(self, index: int) -> int:
        """In a sync group the sender comes first, and then each engine's ranks."""
        return 1 + sum(layout.tp for layout in self._layouts[:index])

    async def _pause(self) -> None:
        if self._syncs:
            await asyncio.gather(*(engine.pause(self._config.pause) for engine in self._engines))

    async def _broadcast(self, version: int, verify: Verify) -> list[Sent]:
        await self._pause()
        sent, _ = await asyncio.gather(
            self._learners.broadcast(self._bucket_elements, verify),
            asyncio.gather(*(self._receive(index, version) for index in range(len(self._engines)))),
        )
        return sent

    async def _receive(self, index: int, version: int) -> None:
        engine, job = self._engines[index], self._job
        if not self._syncs:
            offset, size = self._ranks_before(index), self._ranks_before(len(self._engines))
            backend = "nccl" if job.placement.device == "cuda" else "gloo"
            for stage in self._stages:
                await engine.join_group(stage.name, stage.address, offset, size, backend)
        await engine.begin_update()
        *most, last = [(stage.name, bucket) for stage in self._stages for bucket in stage.buckets]
        for group, bucket in most:
            await engine.receive_bucket(group, bucket, job.dtype, version=None, flush=False)
        # Requests that pause in place keep their cache. Salts keep new ones away from it.
        flush = self._config.pause == "retract" or not self._syncs
        await engine.receive_bucket(*last, job.dtype, version, flush)
        await engine.end_update()

    async def _through_disk(self, version: int, verify: Verify) -> list[Sent]:
        folder = self._job.folder.scratch / "sync"
        sent = await self._learners.write(folder, verify)
        await self._pause()
        await asyncio.gather(
            *(engine.load_folder(str(folder), version) for engine in self._engines)
        )
        return sent

    async def _verify(self, index: int, verify: Verify, sent: list[Sent]) -> None:
        engine, layout = self._engines[index], self._layouts[index]
        place = verify.layouts.index(layout)
        wanted = {name: sums for part in sent for name, sums in part.digests[place].items()}
        if not wanted:
            return
        # The first sync asks for all that the engine holds, to find any that we never send.
        held = await engine.checksums(list(wanted) if self._syncs else None)
        for name in sorted({*wanted, *(n for n in held[0] if n.endswith((".weight", ".bias")))}):
            if [held.get(rank, {}).get(name) for rank in range(layout.tp)] != wanted.get(name):
                raise RunError(
                    f"After a sync, {engine.name} at {engine.endpoint.url} and the learner differ "
                    f"in {name}. Does the engine serve the architecture of model.path?"
                )
