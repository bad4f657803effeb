"""All learner ranks, driven as one."""

import asyncio
import math
import shutil
from collections import Counter
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import TypeVar

from offbeat.configs.errors import RunError
from offbeat.configs.schema import TrainConfig
from offbeat.launch.control.batch import Batch, split
from offbeat.launch.model_files import finish_folder
from offbeat.launch.preflight import Job
from offbeat.launch.roles.learner import (
    GroupOrder,
    LearnerService,
    LearnerSpec,
    Position,
    Sent,
    Verify,
)
from offbeat.launch.rpc import Peer
from offbeat.trainer.objective.advantages import advantages
from offbeat.trainer.update import UpdateStats

T = TypeVar("T")

_MAX_NON_FINITE_STEPS = 5  # in a row


async def _all_within(timeout_s: float, calls: Mapping[Peer, Awaitable[T]]) -> list[T]:
    """A rank whose computation is stuck still answers pings, so each call has a deadline."""
    tasks = {peer: asyncio.ensure_future(call) for peer, call in calls.items()}
    try:
        return await asyncio.wait_for(asyncio.gather(*tasks.values()), timeout_s)
    except TimeoutError:
        late = ", ".join(str(peer.address) for peer, task in tasks.items() if task.cancelled())
        raise RunError(f"{late} did not finish within run.timeout_s={timeout_s:g}.") from None


def learning_rate(config: TrainConfig, step: int) -> float:
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    decay = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return config.lr * decay[config.schedule]


class Learners:
    def __init__(self, job: Job, ranks: list[tuple[Peer, Position]]) -> None:
        self._job, self._ranks = job, ranks
        # One replica holds all the weights, and in each of its stages one rank sends them.
        self._sources = [peer for peer, at in ranks if at.dp == 0]
        self.senders = [peer for peer, at in ranks if at.dp == at.tp == 0]
        self._non_finite_steps = 0
        self._timeout_s = job.config.run.timeout_s

    @classmethod
    async def start(cls, job: Job, peers: list[Peer], env: dict[str, str]) -> "Learners":
        placement = job.placement
        if placement.device == "cuda" and job.config.parallel.tp > 1:
            env = env | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # Megatron's TP overlap needs it

        def spec(peer: Peer) -> LearnerSpec:
            return LearnerSpec(
                job.config,
                str(job.model_dir),
                job.architecture,
                job.dtype,
                placement.device,
                placement.learner_threads,
                env,
                str(job.folder.log(peer.address.name)),
            )

        size, timeout_s = len(peers), job.config.run.timeout_s
        store, *_ = await _all_within(
            timeout_s, {p: p.call(LearnerService.prepare, spec(p), r) for r, p in enumerate(peers)}
        )
        assert store is not None
        starts = {
            peer: peer.call(
                LearnerService.start, store, rank, size, rank % placement.learners_per_node
            )
            for rank, peer in enumerate(peers)
        }
        positions = await _all_within(timeout_s, starts)
        return cls(job, list(zip(peers, positions, strict=True)))

    async def update(self, batch: Batch) -> UpdateStats:
        config, groups = self._job.config, batch.trained
        if (batch.max_lag or 0) > config.staleness.max_lag:
            raise RunError(
                f"Step {batch.step} got tokens with a lag of {batch.max_lag}, above "
                "staleness.max_lag. An engine served older weights than it had confirmed."
            )
        rewards = [[episode.reward for episode in group.summary.episodes] for group in groups]
        orders = [
            GroupOrder(group.actor.address, group.summary.group_id, values)
            for group, values in zip(
                groups, advantages(rewards, config.method.advantage), strict=True
            )
        ]
        tokens = [group.tokens for group in groups]
        shares = split(tokens, config.train.minibatches, self._job.placement.dp)
        lr = learning_rate(config.train, batch.step)
        by_replica = [[[orders[index] for index in part] for part in share] for share in shares]
        calls = {p: p.call(LearnerService.update, by_replica[at.dp], lr) for p, at in self._ranks}
        replies = await _all_within(self._timeout_s, calls)
        sums: Counter[str] = Counter()
        for (_, at), reply in zip(self._ranks, replies, strict=True):
            if at.tp == 0 and at.pp == config.parallel.pp - 1:
                sums.update(reply.sums)
        self._check_progress(batch.step, replies[0].grad_norms)
        return UpdateStats(dict(sums), replies[0].grad_norms)

    def _check_progress(self, step: int, grad_norms: list[float]) -> None:
        stuck = not any(map(math.isfinite, grad_norms))
        self._non_finite_steps = self._non_finite_steps + 1 if stuck else 0
        if self._non_finite_steps == _MAX_NON_FINITE_STEPS:
            raise RunError(
                f"The gradient was not finite in the {_MAX_NON_FINITE_STEPS} steps up to {step}. "
                "Lower train.lr."
            )

    async def broadcast(self, bucket_elements: int, verify: Verify) -> list[Sent]:
        calls = {
            p: p.call(LearnerService.broadcast, bucket_elements, verify) for p in self._sources
        }
        return await _all_within(self._timeout_s, calls)

    async def write(self, folder: Path, verify: Verify) -> list[Sent]:
        """Write the weights as a Hugging Face model folder."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        calls = {p: p.call(LearnerService.write, str(folder), verify) for p in self._sources}
        sent = await _all_within(self._timeout_s, calls)
        files = {name: file for part in sent for name, file in part.files.items()}
        finish_folder(folder, self._job.model_dir, self._job.architecture, files, self._job.dtype)
        return sent

    async def export(self) -> None:
        """The model appears whole or not at all."""
        partial = self._job.folder.scratch / "model"
        await self.write(partial, Verify([], 0, 1))
        partial.rename(self._job.folder.model)
