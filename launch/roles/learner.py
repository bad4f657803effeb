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
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from offbeat.configs.schema import Config
from offbeat.launch import network
from offbeat.launch.roles import cpu_tuning
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.roles.service import Service, main
from offbeat.launch.rpc import Address, Peer, remote
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.update import UpdateStats, update, with_advantages
from offbeat.weight_sync.engine_layout import EngineLayout

if TYPE_CHECKING:
    from torch import Tensor

    from offbeat.weight_sync.sender import Sender

log = logging.getLogger("offbeat.learner")

T = TypeVar("T")


class LearnerSpec(Struct, frozen=True):
    config: Config
    model_dir: str
    architecture: Architecture
    dtype: str
    device: str
    threads: int
    env: dict[str, str]
    log_file: str


class Position(Struct, frozen=True):
    tp: int
    pp: int
    dp: int


class GroupOrder(Struct, frozen=True):
    actor: Address
    group_id: int
    advantages: list[float]


class Verify(Struct, frozen=True):
    """Which checksums to take of the weights as they go out."""

    layouts: list[EngineLayout]
    turn: int
    every: int


class Sent(Struct, frozen=True):
    digests: list[dict[str, list[str]]]  # by layout, parameter name and engine rank
    files: dict[str, str] = {}


class LearnerService(Service):
    def __init__(self, token: str) -> None:
        super().__init__(token)
        self._thread = ThreadPoolExecutor(1)
        self._sender: Sender | None = None

    async def _compute(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    @remote
    async def prepare(self, spec: LearnerSpec, rank: int) -> tuple[str, int] | None:
        """Rank 0 gives the address of the store that all ranks meet at."""
        self._spec, self._timeout_s = spec, spec.config.run.timeout_s
        os.environ.update(spec.env)
        with Path(spec.log_file).open("ab") as file:  # under torchrun, output goes to the terminal
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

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

    def _start(self, store: tuple[str, int], rank: int, size: int, gpu: int) -> Position:
        import torch

        from offbeat.trainer.world import join_world, split_world
        from offbeat.weight_sync.group import connect_store

        spec, config = self._spec, self._spec.config
        device = torch.device("cuda", gpu) if spec.device == "cuda" else torch.device("cpu")
        if spec.device == "cpu":
            cpu_tuning.compute_on_cpu(spec.threads)
        join_world(connect_store(store, self._timeout_s), rank, size, device, self._timeout_s)
        position = Position(
            *split_world(config.parallel.tp, config.parallel.pp, config.train.seed, self._timeout_s)
        )
        from offbeat.trainer.learner import Learner

        dtype = getattr(torch, spec.dtype)
        self._learner = Learner(
            Path(spec.model_dir), spec.architecture, config.train, dtype, device
        )
        self._leads_stage = position.tp == 0
        self._stage = position.pp
        log.info("Rank %d of %d is ready on %s: %s", rank, size, device, position)
        return position

    @remote
    async def update(self, minibatches: list[list[GroupOrder]], lr: float) -> UpdateStats:
        wanted = defaultdict(list)
        for order in (order for minibatch in minibatches for order in minibatch):
            wanted[order.actor].append(order.group_id)
        fetches = (
            Peer(self.session, actor, self.token).call(ActorService.fetch, group_ids)
            for actor, group_ids in wanted.items()
        )
        groups = {
            group.group_id: group for part in await asyncio.gather(*fetches) for group in part
        }

        def run() -> UpdateStats:
            config = self._spec.config
            sequences = [
                [
                    s
                    for order in part
                    for s in with_advantages(groups[order.group_id], order.advantages)
                ]
                for part in minibatches
            ]
            return update(self._learner, sequences, config.method, config.rollout.temperature, lr)

        return await self._compute(run)

    @remote
    async def open_sender(
        self, name: str, size: int, host: str
    ) -> tuple[tuple[str, int], dict[str, list[int]]]:
        """Gives the sync group's address, and the tensors that this stage will send."""
        from offbeat.weight_sync.sender import Sender

        backend = "nccl" if self._spec.device == "cuda" else "gloo"
        listener = network.listen(host if self.host == network.LOOPBACK else self.host)
        self._sender = Sender(name, listener, size, backend, self._timeout_s)
        return self._sender.address, self._learner.weights.shapes()

    @remote
    async def broadcast(self, bucket_elements: int, verify: Verify) -> Sent:
        def send(tensors: Iterator[tuple[str, "Tensor"]]) -> dict[str, str]:
            assert self._sender
            self._sender.send(tensors, bucket_elements)
            return {}

        return await self._compute(self._send, send, verify)

    @remote
    async def write(self, folder: str, verify: Verify) -> Sent:
        from offbeat.weight_sync.shards import write_shards

        write = functools.partial(write_shards, folder=Path(folder), stage=self._stage)
        return await self._compute(self._send, write, verify)

    def _send(
        self, sink: Callable[[Iterator[tuple[str, "Tensor"]]], dict[str, str]], verify: Verify
    ) -> Sent:
        from offbeat.weight_sync.checksums import Checksums

        kv_heads = self._spec.architecture.num_key_value_heads
        sums = [Checksums(layout, kv_heads, verify.turn, verify.every) for layout in verify.layouts]

        def hashed() -> Iterator[tuple[str, "Tensor"]]:
            for name, tensor in self._learner.weights.gather():
                for checksums in sums:
                    checksums.add(name, tensor)
                yield name, tensor

        # The other ranks of the stage only take part in the gather, which gives them nothing.
        files = sink(hashed()) if self._leads_stage else {name: "" for name, _ in hashed()}
        return Sent([checksums.digests() for checksums in sums], files)


if __name__ == "__main__":
    cpu_tuning.before_torch()
    main(LearnerService)
