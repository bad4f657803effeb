"""All learner ranks, driven as one."""

import asyncio
import contextlib
import math
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from offbeat.configs.errors import RunError
from offbeat.configs.schema import TrainConfig
from offbeat.launch.control.batch import Batch, split
from offbeat.launch.fleet.life import Lost
from offbeat.launch.fleet.turns import Turns
from offbeat.launch.preflight import Job
from offbeat.launch.roles.learner import (
    NO_CHECKSUMS,
    GroupOrder,
    LearnerService,
    LearnerSpec,
    Position,
    Sent,
    Verify,
)
from offbeat.launch.rpc import Crashed, Peer, Unreachable
from offbeat.launch.storage.adapter_files import finish_adapter_folder
from offbeat.launch.storage.checkpoints import Checkpoint
from offbeat.launch.storage.model_files import copy_tokenizer, finish_folder
from offbeat.launch.storage.run_folder import writing
from offbeat.trainer.objective.advantages import advantages
from offbeat.trainer.update import UpdateStats
from offbeat.weight_sync.buckets import Bucket

P = ParamSpec("P")
T = TypeVar("T")

_MAX_NON_FINITE_STEPS = 5  # in a row


async def _all_within(
    timeout_s: float,
    calls: Mapping[Peer, Awaitable[T]],
    duty: str = "finish within run.timeout_s={:g}",
) -> list[T]:
    """A rank whose computation is stuck still answers pings, so each call has a deadline."""
    tasks = {peer: asyncio.ensure_future(call) for peer, call in calls.items()}
    try:
        async with asyncio.timeout(timeout_s):
            return await asyncio.gather(*tasks.values())
    except TimeoutError:
        late = ", ".join(str(peer.address) for peer, task in tasks.items() if task.cancelled())
        raise Lost(f"{late} did not {duty.format(timeout_s)}.") from None
    except (Unreachable, Crashed) as error:
        raise Lost(str(error)) from None
    finally:
        for task in tasks.values():
            task.cancel()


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
    def __init__(self, job: Job, ranks: list[tuple[Peer, Position]], turns: Turns) -> None:
        self._job, self._ranks, self._turns = job, ranks, turns
        self._is_resting = False
        self._peers = [peer for peer, _ in ranks]
        # In each stage, one rank gathers the weights from the others and sends them.
        self._stages = [
            [peer for peer, at in ranks if at.pp == stage]
            for stage in range(job.config.parallel.pp)
        ]
        self._senders = [peer for peer, at in ranks if at.leads_stage]
        self._non_finite_steps = 0
        self._timeout_s = job.config.run.timeout_s

    @classmethod
    async def start(
        cls,
        job: Job,
        peers: list[Peer],
        turns: Turns,
        checkpoint: Checkpoint | None,
        our_address: str,
    ) -> "Learners":
        placement, env = job.placement, {}
        if placement.device == "cuda" and job.config.parallel.tp > 1:
            env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron's TP overlap needs it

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
                str(checkpoint.learner) if checkpoint else None,
                our_address,
            )

        size, timeout_s = len(peers), job.config.run.timeout_s
        await turns.put_engines_to_sleep()
        store, *_ = await _all_within(
            timeout_s, {p: p.call(LearnerService.prepare, spec(p), r) for r, p in enumerate(peers)}
        )
        assert store is not None
        starts = {
            peer: peer.call(LearnerService.start, store, rank, size, max(seat.gpus, default=0))
            for rank, (peer, seat) in enumerate(zip(peers, placement.learners, strict=True))
        }
        positions = await _all_within(timeout_s, starts)
        return cls(job, list(zip(peers, positions, strict=True)), turns)

    async def fetch(self, batch: Batch) -> bool:
        """Have each rank get its groups. False if an actor was lost, and some groups with it."""
        config, groups = self._job.config, batch.trained
        if (batch.max_lag or 0) > config.staleness.max_lag:
            raise RunError(
                f"Step {batch.step} got tokens with a lag of {batch.max_lag}, above "
                "staleness.max_lag. An engine served older weights than it had confirmed."
            )
        rewards = [[episode.reward for episode in group.summary.episodes] for group in groups]
        orders = [
            GroupOrder(group.actor.peer.address, group.group_id, values)
            for group, values in zip(
                groups, advantages(rewards, config.method.advantage), strict=True
            )
        ]
        tokens = [group.tokens for group in groups]
        shares = split(tokens, config.train.minibatches, self._job.placement.dp)
        by_replica = [[[orders[index] for index in part] for part in share] for share in shares]
        lives = {actor.life.name: actor.life for actor in batch.by_actor}
        try:
            async with contextlib.AsyncExitStack() as guards:
                for life in lives.values():
                    await guards.enter_async_context(life.guard())
                calls = {
                    p: p.call(LearnerService.fetch, by_replica[at.dp]) for p, at in self._ranks
                }
                replies = await _all_within(self._timeout_s, calls)
        except Lost:
            if not any(life.cause for life in lives.values()):
                raise
            return False
        unreachable = {name: why for reply in replies for name, why in reply.items()}
        await asyncio.gather(
            *(lives[name].blame(RunError(why)) for name, why in unreachable.items())
        )
        return not unreachable

    async def update(self, batch: Batch) -> UpdateStats:
        """Train on the batch that was fetched last."""
        config = self._job.config
        lr = learning_rate(config.train, batch.step)
        async with self._awake():
            replies = await self._call(self._peers, LearnerService.update, lr)
        sums: Counter[str] = Counter()
        for (_, at), reply in zip(self._ranks, replies, strict=True):
            if at.tp == at.cp == 0 and at.pp == config.parallel.pp - 1:
                sums.update(reply.sums)
        self._check_progress(batch.step, replies[0].grad_norms)
        return UpdateStats(dict(sums), replies[0].grad_norms, replies[0].expert_load)

    def _check_progress(self, step: int, grad_norms: list[float]) -> None:
        stuck = not any(map(math.isfinite, grad_norms))
        self._non_finite_steps = self._non_finite_steps + 1 if stuck else 0
        if self._non_finite_steps == _MAX_NON_FINITE_STEPS:
            raise RunError(
                f"The gradient was not finite in the {_MAX_NON_FINITE_STEPS} steps up to {step}. "
                "Lower train.lr."
            )

    async def open_senders(
        self, names: list[str], size: int
    ) -> list[tuple[tuple[str, int], list[Bucket]]]:
        """For each stage, its group's address and the buckets that it will send."""
        pairs = zip(self._senders, names, strict=True)
        calls = {p: p.call(LearnerService.open_sender, name, size) for p, name in pairs}
        return await _all_within(self._timeout_s, calls)

    async def close_senders(self, timeout_s: float) -> None:
        """NCCL can't be stopped while a group forms. Such a rank counts as lost."""
        calls = {peer: peer.call(LearnerService.close_sender) for peer in self._senders}
        await _all_within(timeout_s, calls, "leave a broken sync group within {:g} s")

    async def broadcast(self, stage: int, verify: Verify) -> list[Sent]:
        return await self._call(self._stages[stage], LearnerService.broadcast, verify)

    async def hash_base(self, verify: Verify) -> Sent:
        (sent,) = await self._call(self._peers[:1], LearnerService.hash_base, verify)
        return sent

    async def snapshot(self, copy: bool) -> None:
        copy |= self._job.config.engine.colocate  # the learner may rest before it is written
        async with self._awake():
            await self._call(self._peers, LearnerService.snapshot, copy)

    async def write_snapshot(self, folder: Path) -> None:
        await self._call(self._peers, LearnerService.write_snapshot, str(folder))

    async def write(self, folder: Path, verify: Verify) -> list[Sent]:
        """Write the weights as a Hugging Face model folder, or the adapter as a PEFT folder."""
        job, sources = self._job, [peer for stage in self._stages for peer in stage]
        shutil.rmtree(folder, ignore_errors=True)
        with writing(folder):
            folder.mkdir(parents=True)
            async with self._awake():
                sent = await self._call(sources, LearnerService.write, str(folder), verify)
            files = {name: file for part in sent for name, file in part.files.items()}
            if (lora := job.config.lora).rank:
                base = job.config.model.path or ""
                await asyncio.to_thread(
                    finish_adapter_folder, folder, files, job.architecture, lora, base
                )
            else:
                finish_folder(folder, job.model_dir, job.architecture, files, job.dtype)
        return sent

    async def export(self) -> None:
        """The model appears whole or not at all."""
        folder = self._job.folder
        await self.write(draft := folder.scratch / "model", NO_CHECKSUMS)
        if self._job.config.lora.rank:
            with writing(draft):
                copy_tokenizer(draft, self._job.model_dir)
        if folder.model.exists():  # of a run that has since been given more steps
            folder.model.rename(folder.scratch / "earlier-model")
        draft.rename(folder.model)

    @contextlib.asynccontextmanager
    async def _awake(self) -> AsyncIterator[None]:
        """With engine.colocate, the engines sleep from now until their next sync."""
        async with self._turns.for_learner(self._rest):
            if self._is_resting:
                await self._call(self._peers, LearnerService.wake)
                self._is_resting = False
            yield

    async def _rest(self) -> None:
        self._is_resting = True
        await self._call(self._peers, LearnerService.rest)

    async def _call(
        self,
        peers: list[Peer],
        method: Callable[Concatenate[Any, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        return await _all_within(
            self._timeout_s, {p: p.call(method, *args, **kwargs) for p in peers}
        )
