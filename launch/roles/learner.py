"""A learner rank's process.

The controller imports this module for its signatures, so torch is imported only inside methods.
"""

import asyncio
import functools
import logging
import os
import traceback
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch.placement.engine_limits import replayed_routing
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.roles.tenants import TenantService
from offbeat.launch.storage.checkpoints import damaged
from offbeat.rollout.data.rows import unpack_row
from offbeat.rollout.records import Group
from offbeat.rollout.user_code.named_code import load_name
from offbeat.runtime import cpu_tuning, log_file, network
from offbeat.runtime.process_setup import hidden, long_lived
from offbeat.runtime.rpc import Address, Peer, Unreachable, remote
from offbeat.runtime.service import main
from offbeat.trainer.kernels.choice import Kernels
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.splits import record_layers
from offbeat.trainer.samples import Credit, Minibatch, Sample, SampleInfo, StepInfo, UpdateStats
from offbeat.weight_sync.rank_weights import WeightService

if TYPE_CHECKING:
    from offbeat.trainer.backend import ModelSet
    from offbeat.trainer.megatron.weights.state import Snapshot

log = logging.getLogger("offbeat.learner")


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
    code_dir: str
    is_shared: bool = False  # among the clients of `offbeat serve`


class Position(Struct, frozen=True):
    tp: int
    pp: int
    dp: int
    cp: int

    @property
    def leads_stage(self) -> bool:
        return self.tp == self.dp == self.cp == 0


def layers_to_fetch(config: Config, model: Architecture, at: Position) -> list[int] | None:
    """The layers whose routing records a rank fetches, or None if the run replays none."""
    if not replayed_routing(config, model):
        return None
    return record_layers(model, config.parallel, at.pp)[at.cp * config.parallel.tp + at.tp]


class GroupOrder(Struct, frozen=True):
    actor: Address
    group_id: int
    samples: list[tuple[int, str, SampleInfo]]  # each with its episode and role


class MinibatchOrder(Struct, frozen=True):
    groups: list[GroupOrder]
    skipped: int  # as in Minibatch
    skipped_tokens: int


def _samples(group: Group, order: GroupOrder) -> Iterator[Sample]:
    row = unpack_row(group.row) if group.row else {}
    sequences = functools.cache(lambda episode: [*group.episodes[episode].sequences()])
    for episode, role, facts in order.samples:
        yield Sample(facts, [s for s in sequences(episode) if s.role == role], row)


class LearnerService(WeightService, TenantService):
    _trained: "ModelSet"

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self._writer = ThreadPoolExecutor(1)
        self._credits: list[Credit] = []
        self._expert_layers: list[int] | None = None
        self._prefetched: dict[int, Group] = {}

    @remote
    async def prepare(self, spec: LearnerSpec, rank: int) -> tuple[str, int] | None:
        """Rank 0 gives the address of the store that all ranks meet at."""
        self._spec, self._timeout_s = spec, spec.config.run.timeout_s
        # Under torchrun a rank may be on loopback, while the user's engines are elsewhere.
        self._sync_host = spec.controller_address if self.host == network.LOOPBACK else self.host
        for name, value in (network.collective_env(self._sync_host) | spec.env).items():
            os.environ.setdefault(name, value)
        log_file.redirect_output(Path(spec.log_file))  # under torchrun, it goes to the terminal

        @long_lived()
        def open_store() -> tuple[str, int] | None:
            from offbeat.weight_sync.transports.broadcast_group import host_store

            if rank > 0:
                return None
            self._store = host_store(network.listen(self.host), self._timeout_s)
            return self._store.host, self._store.port

        return await self._compute(open_store)

    @remote
    async def start(self, store: tuple[str, int], rank: int, size: int, gpu: int) -> Position:
        position = await self._compute(self._start, store, rank, size, gpu)
        if not self._spec.is_shared:
            spec = self._spec
            self._expert_layers = layers_to_fetch(spec.config, spec.architecture, position)
            await self._compute(self._load_method)
        return position

    def _load_method(self) -> None:
        from offbeat.trainer.objective.custom import Custom
        from offbeat.trainer.update import Update

        config, functions = self._spec.config, {}
        for kind in ("advantage", "loss"):
            if name := getattr(config.method.custom, kind):
                try:
                    functions[kind] = load_name("", name, config, self._spec.code_dir)
                except Exception:
                    failure = f"method.custom.{kind}={name} can't be imported."
                    raise ConfigError(f"{failure}\n{traceback.format_exc(-3)}") from None
        self._update = Update(
            self._trained,
            config.method,
            config.rollout,
            config.train.seed,
            Custom(functions, config.method.custom.params),
        )

    @long_lived()
    @hidden("transformers")  # Megatron would import it, for tokenizers that we don't use
    def _start(self, store: tuple[str, int], rank: int, size: int, gpu: int) -> Position:
        import torch

        from offbeat.trainer.megatron.world import join_world, split_world
        from offbeat.weight_sync.transports.broadcast_group import connect_store

        spec, config = self._spec, self._spec.config
        device = torch.device("cuda", gpu) if spec.device == "cuda" else torch.device("cpu")
        if spec.device == "cpu":
            cpu_tuning.compute_on_cpu(spec.threads)
        join_world(connect_store(store, self._timeout_s), rank, size, device, self._timeout_s)
        position = Position(*split_world(config.parallel, config.train.seed, self._timeout_s))
        from offbeat.trainer.megatron.models import Models
        from offbeat.trainer.megatron.tenants.shared import SharedModel
        from offbeat.trainer.megatron.weights.saved_tensors import UnreadableCheckpoint

        folder, dtype = Path(spec.model_dir), getattr(torch, spec.dtype)
        if spec.is_shared:
            self.share(SharedModel(folder, spec.architecture, config, dtype, device), position.pp)
            return position
        checkpoint = Path(spec.checkpoint) if spec.checkpoint else None
        try:
            self._models = Models(folder, spec.architecture, config, dtype, device, checkpoint)
        except UnreadableCheckpoint as error:
            raise damaged(Path(spec.checkpoint or ""), error) from None
        self._trained = self._models
        timeout = timedelta(seconds=self._timeout_s)
        self._writers = torch.distributed.new_group(backend="gloo", timeout=timeout)
        self.offer_weights(spec, position, self._models.policy.weights, self._sync_host)
        log.info("Rank %d of %d is ready on %s: %s", rank, size, device, position)
        return position

    @remote
    async def prefetch(self, minibatches: list[MinibatchOrder], kept: set[int]) -> dict[str, str]:
        """Get groups from their actors, also during a computation, and keep them for `fetch`.

        Of those that came earlier, only the `kept` stay. Gives the actors that can't be reached,
        and why.
        """
        groups = self._prefetched = {id: g for id, g in self._prefetched.items() if id in kept}
        wanted, unreachable = defaultdict(list), {}
        for order in (order for minibatch in minibatches for order in minibatch.groups):
            if order.group_id not in groups:
                wanted[order.actor].append(order.group_id)

        async def fetch_from(actor: Address) -> None:
            try:
                peer = Peer(self.session, actor, self.token)
                fetched = await peer.call(ActorService.fetch, wanted[actor], self._expert_layers)
                groups.update((group.group_id, group) for group in fetched)
            except Unreachable as error:
                unreachable[actor.name] = str(error)

        await asyncio.gather(*map(fetch_from, wanted))
        return unreachable

    @remote
    async def fetch(self, minibatches: list[MinibatchOrder], kept: set[int]) -> dict[str, str]:
        """As `prefetch`, and then set the groups aside for the next `accumulate` or `evaluate`.

        This is a call of its own so that no rank enters a collective unless all have their data.
        """
        if not (unreachable := await self.prefetch(minibatches, kept)):
            ids = (order.group_id for minibatch in minibatches for order in minibatch.groups)
            self._fetched = minibatches, {id: self._prefetched.pop(id) for id in ids}
        return unreachable

    def _take_fetched(self) -> list[Minibatch]:
        (orders, groups), self._fetched = self._fetched, ([], {})
        return [
            Minibatch(
                [s for order in part.groups for s in _samples(groups[order.group_id], order)],
                part.skipped,
                part.skipped_tokens,
            )
            for part in orders
        ]

    @remote
    async def accumulate(self, step: StepInfo, is_last: bool, recorded: set[int]) -> None:
        """`update` will give the advantages of the `recorded` groups."""
        places = {
            facts.number: (order.group_id, episode, role)
            for part in self._fetched[0]
            for order in part.groups
            if order.group_id in recorded
            for episode, role, facts in order.samples
        }

        def run() -> None:
            self._update.accumulate(self._take_fetched(), step, is_last)
            found = self._update.advantages(places).items()
            self._credits += [Credit(*places[number], runs) for number, runs in found]

        await self._compute(run)

    @remote
    async def evaluate(self) -> UpdateStats:
        def run() -> UpdateStats:
            samples = [sample for part in self._take_fetched() for sample in part.samples]
            return self._update.evaluate(Minibatch(samples))

        return await self._compute(run)

    @remote
    async def update(self, lr: float) -> UpdateStats:
        credits, self._credits = self._credits, []
        return replace(await self._compute(self._update.finish, lr), credits=credits)

    @remote
    async def kernels(self) -> Kernels:
        return self._shared.kernels if self._spec.is_shared else self._models.policy.kernels

    @remote
    async def test_collectives(self) -> dict[str, float]:
        from offbeat.trainer.megatron import cluster_probe

        return await self._compute(cluster_probe.test_collectives, self._models.policy.device)

    @remote
    async def train_at_length(self, tokens: int, lr: float) -> int:
        from offbeat.trainer.megatron import cluster_probe

        vocab_size = self._spec.architecture.vocab_size
        return await self._compute(
            cluster_probe.train_at_length, self._models, self._spec.config, vocab_size, tokens, lr
        )

    @remote
    async def fingerprint(self) -> list[float]:
        from offbeat.trainer.megatron import cluster_probe

        return await self._compute(cluster_probe.fingerprint, self._models)

    @remote
    async def rest(self) -> None:
        await self._compute(self._models.offload)

    @remote
    async def wake(self) -> None:
        await self._compute(self._models.wake)

    @remote
    async def snapshot(self, copy: bool) -> None:
        self._snapshots: dict[str, Snapshot] = await self._compute(self._models.snapshot, copy)

    @remote
    async def write_snapshot(self, folder: str) -> None:
        """Updates go on meanwhile."""
        snapshots, self._snapshots = self._snapshots, {}
        loop = asyncio.get_running_loop()
        for name, snapshot in snapshots.items():
            path = Path(folder, name)
            await loop.run_in_executor(self._writer, snapshot.write, path, self._writers)


if __name__ == "__main__":
    cpu_tuning.before_torch()
    main(LearnerService)
