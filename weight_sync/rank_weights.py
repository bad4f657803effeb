"""The calls by which a learner rank gives out its weights. torch is imported only inside them.

They run on a thread of their own. docs/architecture.md says when they may run beside training.
"""

import asyncio
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from offbeat.configs.sections.sync import BUCKET_MB
from offbeat.runtime import network
from offbeat.runtime.rpc import remote
from offbeat.runtime.service import Service
from offbeat.trainer.model.checkpoint import tensor_shapes
from offbeat.trainer.model.model_files import tensor_dtype
from offbeat.weight_sync.buckets import Bucket, plan_buckets
from offbeat.weight_sync.engine_layout import EngineLayout, engine_model_info

if TYPE_CHECKING:
    import torch

    from offbeat.launch.roles.learner import LearnerSpec, Position
    from offbeat.trainer.megatron.weights.transfer import StageWeights
    from offbeat.weight_sync.checksums import Checksums
    from offbeat.weight_sync.transports.broadcast_sender import Sender
    from offbeat.weight_sync.transports.delta_writer import DeltaWriter

T = TypeVar("T")
Tensors = Iterator[tuple[str, "torch.Tensor"]]


class Verify(Struct, frozen=True):
    """Which checksums to take of the weights as they go out."""

    layouts: list[EngineLayout]
    turn: int
    every: int


NO_CHECKSUMS = Verify([], 0, 1)


class Sent(Struct, frozen=True):
    digests: list[dict[str, list[str]]]  # by layout, parameter name and engine rank
    size_bytes: int = 0
    files: dict[str, str] = {}
    error: str | None = None  # why the broadcast broke off


class WeightService(Service):
    """A channel is one WeightSync of the controller's. Each has its own groups and delta base."""

    def offer_weights(
        self, spec: "LearnerSpec", position: "Position", weights: "StageWeights", host: str
    ) -> None:
        """Every rank calls this once, on the thread that computes. Engines reach it at `host`."""
        import torch

        self._job, self._position, self._weights, self._sync_host = spec, position, weights, host
        self._bucket_bytes = int((spec.config.sync.bucket_mb or BUCKET_MB[spec.device]) * 2**20)
        dtype_of = functools.partial(tensor_dtype, run_dtype=spec.dtype)
        self._buckets = plan_buckets(weights.shapes(), dtype_of, self._bucket_bytes)
        self._senders: dict[str, Sender] = {}
        self._deltas: dict[str, DeltaWriter] = {}
        timeout = timedelta(seconds=spec.config.run.timeout_s)
        self._host_group = torch.distributed.new_group(backend="gloo", timeout=timeout)
        self._sync_thread = ThreadPoolExecutor(1)
        self._stream = torch.cuda.Stream() if spec.device == "cuda" else None

    @remote
    async def open_sender(
        self, channel: str, name: str, size: int
    ) -> tuple[tuple[str, int], list[Bucket]]:
        """Gives the sync group's address, and the buckets that this stage will send."""
        from offbeat.weight_sync.transports.broadcast_sender import Sender

        backend = "nccl" if self._job.device == "cuda" else "gloo"
        timeout_s = self._job.config.run.stall_timeout_s  # for each tensor
        sender = Sender(name, network.listen(self._sync_host), size, backend, timeout_s)
        self._senders[channel] = sender
        return sender.address, self._buckets

    @remote
    async def close_sender(self, channel: str) -> None:
        """Also in the middle of a broadcast, which then breaks off."""
        if sender := self._senders.get(channel):
            await asyncio.to_thread(sender.abort)
            await self._aside(sender.close)

    @remote
    async def broadcast(self, channel: str, verify: Verify) -> Sent:
        def send(tensors: Tensors) -> Sent:
            error = self._senders[channel].send(tensors, self._buckets, self._bucket_bytes)
            return Sent([], error=error)

        return await self._aside(self._give, send, verify, self._job.device == "cpu")

    @remote
    async def write(self, folder: str, verify: Verify) -> Sent:
        from offbeat.weight_sync.shards import write_shards

        def save(tensors: Tensors) -> Sent:
            files = write_shards(tensors, Path(folder), self._position.pp, self._bucket_bytes)
            return Sent([], files=files)

        # A colocated learner never trains meanwhile, so it may use Megatron's faster groups.
        return await self._aside(self._give, save, verify, not self._job.config.engine.colocate)

    @remote
    async def write_delta(self, channel: str, path: str) -> int | None:
        """What changed since the channel's last call. Gives its size, or None if it won't do."""
        from offbeat.weight_sync.transports.delta_writer import DeltaWriter

        if writer := self._deltas.get(channel):
            return await self._aside(writer.write, Path(path))
        self._deltas[channel] = await self._aside(DeltaWriter, self._weights.own_shards())
        return None

    @remote
    async def hash_weights(self, verify: Verify) -> Sent:
        """Only what is to be hashed is gathered."""
        sums = self._checksums(verify)

        def is_due(name: str) -> bool:
            return any(checksums.is_due(name) for checksums in sums)

        tensors = self._weights.gather(self._bucket_bytes, self._host_group, is_due)
        return await self._aside(_hash_all, tensors, sums)

    @remote
    async def hash_base(self, verify: Verify) -> Sent:
        """The checksums of the starting model's files, which LoRA never changes."""
        return await self._aside(_hash_all, self._base_tensors(), self._checksums(verify))

    def _base_tensors(self) -> Tensors:
        import torch

        from offbeat.trainer.model.source import SourceWeights

        spec = self._job
        source = SourceWeights(Path(spec.model_dir), spec.architecture)
        for name in tensor_shapes(spec.architecture):
            yield name, source.part(name)[:].to(getattr(torch, tensor_dtype(name, spec.dtype)))

    def _checksums(self, verify: Verify) -> list["Checksums"]:
        from offbeat.weight_sync.checksums import Checksums

        facts = engine_model_info(self._job.architecture)
        return [Checksums(layout, facts, verify.turn, verify.every) for layout in verify.layouts]

    def _give(self, sink: Callable[[Tensors], Sent], verify: Verify, via_host: bool) -> Sent:
        tensors = self._weights.gather(self._bucket_bytes, self._host_group if via_host else None)
        if not self._position.leads_stage:  # it takes part in the gather, which gives it nothing
            return _hash_all(tensors, self._checksums(verify))
        sums, sizes = self._checksums(verify), []

        def hashed() -> Tensors:
            for name, tensor in tensors:
                yield name, tensor
                for checksums in sums:  # while it is on its way
                    checksums.add(name, tensor)
                sizes.append(tensor.nbytes)

        sent = sink(hashed())
        return replace(sent, digests=[c.digests() for c in sums], size_bytes=sum(sizes))

    async def _aside(self, function: Callable[..., T], *args: Any) -> T:
        def run() -> T:
            import torch

            if self._stream is None:
                return function(*args)
            # Each thread has its own current device and stream. The optimizer ran on the default.
            torch.cuda.set_device(self._stream.device)
            self._stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(self._stream):
                result = function(*args)
            self._stream.synchronize()
            return result

        return await asyncio.get_running_loop().run_in_executor(self._sync_thread, run)


def _hash_all(tensors: Tensors, sums: list["Checksums"]) -> Sent:
    for name, tensor in tensors:
        for checksums in sums:
            checksums.add(name, tensor)
    return Sent([checksums.digests() for checksums in sums])
