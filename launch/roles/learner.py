"""A learner rank's process. Calls compute on one thread, so that pings are always answered.

The controller imports this module for its signatures, so torch is imported only inside methods.
"""

import asyncio
import functools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from offbeat.configs.schema import Config
from offbeat.launch import network
from offbeat.launch.fleet.engine_support import model_facts
from offbeat.launch.process_setup import long_lived
from offbeat.launch.roles import cpu_tuning
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.roles.service import Service, main
from offbeat.launch.rpc import Address, Peer, Unreachable, remote
from offbeat.launch.storage.checkpoints import damaged
from offbeat.launch.storage.model_files import tensor_dtype
from offbeat.rollout.records import Group
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.checkpoint import tensor_shapes
from offbeat.trainer.update import UpdateStats, update, with_advantages
from offbeat.weight_sync.buckets import Bucket, plan_buckets
from offbeat.weight_sync.engine_layout import EngineLayout

if TYPE_CHECKING:
    from torch import Tensor

    from offbeat.trainer.state import Snapshot
    from offbeat.weight_sync.checksums import Checksums
    from offbeat.weight_sync.sender import Sender

log = logging.getLogger("offbeat.learner")

T = TypeVar("T")

_BUCKET_MB = {"cpu": 64, "cuda": 512}


class LearnerSpec(Struct, frozen=True):
    config: Config
    model_dir: str
    architecture: Architecture
    dtype: str
    device: str
    threads: int
    env: dict[str, str]
    log_file: str
    checkpoint: str | None
    controller_address: str


class Position(Struct, frozen=True):
    tp: int
    pp: int
    dp: int
    cp: int

    @property
    def leads_stage(self) -> bool:
        return self.tp == self.dp == self.cp == 0


class GroupOrder(Struct, frozen=True):
    actor: Address
    group_id: int
    advantages: list[float]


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


class LearnerService(Service):
    def __init__(self, token: str) -> None:
        super().__init__(token)
        self._thread = ThreadPoolExecutor(1)
        self._writer = ThreadPoolExecutor(1)
        self._sender: Sender | None = None

    async def _compute(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    @remote
    async def prepare(self, spec: LearnerSpec, rank: int) -> tuple[str, int] | None:
        """Rank 0 gives the address of the store that all ranks meet at."""
        self._spec, self._timeout_s = spec, spec.config.run.timeout_s
        self._bucket_bytes = int((spec.config.sync.bucket_mb or _BUCKET_MB[spec.device]) * 2**20)
        # Under torchrun a rank may be on loopback, while the user's engines are elsewhere.
        self._sync_host = spec.controller_address if self.host == network.LOOPBACK else self.host
        for name, value in (network.collective_env(self._sync_host) | spec.env).items():
            os.environ.setdefault(name, value)
        with Path(spec.log_file).open("ab") as file:  # under torchrun, output goes to the terminal
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

        @long_lived()
        def open_store() -> tuple[str, int] | None:
            from offbeat.weight_sync.group import host_store

            if rank > 0:
                return None
            self._store = host_store(network.listen(self.host), self._timeout_s)
            return self._store.host, self._store.port

        return await self._compute(open_store)

    @remote
    async def start(self, store: tuple[str, int], rank: int, size: int, gpu: int) -> Position:
        return await self._compute(self._start, store, rank, size, gpu)

    @long_lived()
    def _start(self, store: tuple[str, int], rank: int, size: int, gpu: int) -> Position:
        import torch

        from offbeat.trainer.world import join_world, split_world
        from offbeat.weight_sync.group import connect_store

        spec, config = self._spec, self._spec.config
        device = torch.device("cuda", gpu) if spec.device == "cuda" else torch.device("cpu")
        if spec.device == "cpu":
            cpu_tuning.compute_on_cpu(spec.threads)
        join_world(connect_store(store, self._timeout_s), rank, size, device, self._timeout_s)
        position = Position(*split_world(config.parallel, config.train.seed, self._timeout_s))
        from offbeat.trainer.learner import Learner
        from offbeat.trainer.saved_weights import UnreadableCheckpoint

        dtype = getattr(torch, spec.dtype)
        checkpoint = Path(spec.checkpoint) if spec.checkpoint else None
        try:
            self._learner = Learner(
                Path(spec.model_dir),
                spec.architecture,
                config.train,
                dtype,
                device,
                checkpoint,
                config.parallel,
                config.lora,
            )
        except UnreadableCheckpoint as error:
            raise damaged(Path(spec.checkpoint or ""), error) from None
        timeout = timedelta(seconds=self._timeout_s)
        self._writers = torch.distributed.new_group(backend="gloo", timeout=timeout)
        self._leads_stage = position.leads_stage
        self._stage = position.pp
        log.info("Rank %d of %d is ready on %s: %s", rank, size, device, position)
        return position

    @remote
    async def fetch(self, minibatches: list[list[GroupOrder]]) -> dict[str, str]:
        """Get the next update's groups. Gives the actors that can't be reached, and why.

        This is a call of its own so that no rank enters a collective unless all have their data.
        """
        wanted = defaultdict(list)
        for order in (order for minibatch in minibatches for order in minibatch):
            wanted[order.actor].append(order.group_id)
        groups: dict[int, Group] = {}
        unreachable = {}

        async def fetch_from(actor: Address) -> None:
            try:
                peer = Peer(self.session, actor, self.token)
                groups.update(
                    (g.group_id, g) for g in await peer.call(ActorService.fetch, wanted[actor])
                )
            except Unreachable as error:
                unreachable[actor.name] = str(error)

        await asyncio.gather(*map(fetch_from, wanted))
        if not unreachable:
            self._batch = [
                [(groups[o.group_id], o.advantages) for o in part] for part in minibatches
            ]
        return unreachable

    @remote
    async def update(self, lr: float) -> UpdateStats:
        batch, self._batch, config = self._batch, [], self._spec.config

        def run() -> UpdateStats:
            sequences = [[s for scored in part for s in with_advantages(*scored)] for part in batch]
            return update(self._learner, sequences, config.method, config.rollout.temperature, lr)

        return await self._compute(run)

    @remote
    async def rest(self) -> None:
        await self._compute(self._learner.rest)

    @remote
    async def wake(self) -> None:
        await self._compute(self._learner.wake)

    @remote
    async def snapshot(self, copy: bool) -> None:
        self._snapshot: Snapshot | None = await self._compute(self._learner.state.snapshot, copy)

    @remote
    async def write_snapshot(self, folder: str) -> None:
        """Updates go on meanwhile."""
        snapshot, self._snapshot = self._snapshot, None
        assert snapshot
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._writer, snapshot.write, Path(folder), self._writers)

    @remote
    async def open_sender(self, name: str, size: int) -> tuple[tuple[str, int], list[Bucket]]:
        """Gives the sync group's address, and the buckets that this stage will send."""
        from offbeat.weight_sync.sender import Sender

        backend = "nccl" if self._spec.device == "cuda" else "gloo"
        timeout_s = self._spec.config.run.stall_timeout_s  # for each bucket
        self._sender = Sender(name, network.listen(self._sync_host), size, backend, timeout_s)
        dtype_of = functools.partial(tensor_dtype, run_dtype=self._spec.dtype)
        self._buckets = plan_buckets(self._learner.weights.shapes(), dtype_of, self._bucket_bytes)
        return self._sender.address, self._buckets

    @remote
    async def close_sender(self) -> None:
        """Also in the middle of a broadcast, which then breaks off."""
        if sender := self._sender:
            await asyncio.to_thread(sender.abort)
            await self._compute(sender.close)

    @remote
    async def broadcast(self, verify: Verify) -> Sent:
        sender, errors = self._sender, []

        def send(tensors: Iterator[tuple[str, "Tensor"]]) -> dict[str, str]:
            assert sender
            errors.append(sender.send(tensors, self._buckets))
            return {}

        sent = await self._compute(self._send, send, verify)
        return replace(sent, error=next(iter(errors), None))

    @remote
    async def write(self, folder: str, verify: Verify) -> Sent:
        from offbeat.weight_sync.shards import write_shards

        write = functools.partial(
            write_shards, folder=Path(folder), stage=self._stage, max_bytes=self._bucket_bytes
        )
        return await self._compute(self._send, write, verify)

    @remote
    async def hash_base(self, verify: Verify) -> Sent:
        """The checksums of the starting model's files, which LoRA never changes."""
        return await self._compute(self._hash_base, verify)

    def _hash_base(self, verify: Verify) -> Sent:
        import torch

        from offbeat.trainer.model.source import SourceWeights

        spec, sums = self._spec, self._checksums(verify)
        source = SourceWeights(Path(spec.model_dir), spec.architecture)
        for name in tensor_shapes(spec.architecture):
            tensor = source.part(name)[:].to(getattr(torch, tensor_dtype(name, spec.dtype)))
            for checksums in sums:
                checksums.add(name, tensor)
        return Sent([checksums.digests() for checksums in sums])

    def _checksums(self, verify: Verify) -> list["Checksums"]:
        from offbeat.weight_sync.checksums import Checksums

        facts = model_facts(self._spec.architecture)
        return [Checksums(layout, facts, verify.turn, verify.every) for layout in verify.layouts]

    def _send(
        self, sink: Callable[[Iterator[tuple[str, "Tensor"]]], dict[str, str]], verify: Verify
    ) -> Sent:
        sums, sizes = self._checksums(verify), []

        def hashed() -> Iterator[tuple[str, "Tensor"]]:
            for name, tensor in self._learner.weights.gather():
                for checksums in sums:
                    checksums.add(name, tensor)
                sizes.append(tensor.nbytes)
                yield name, tensor
                del tensor  # before the next is gathered

        # The other ranks of the stage only take part in the gather, which gives them nothing.
        files = sink(hashed()) if self._leads_stage else {name: "" for name, _ in hashed()}
        return Sent([checksums.digests() for checksums in sums], sum(sizes), files)


if __name__ == "__main__":
    cpu_tuning.before_torch()
    main(LearnerService)
