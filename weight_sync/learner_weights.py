"""The weights of all learner ranks, as the controller asks for them."""

import asyncio
import contextlib
import itertools
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from offbeat.launch.preflight import Job
from offbeat.launch.roles.learner import Position
from offbeat.runtime.deadlines import all_within
from offbeat.runtime.files import writing
from offbeat.runtime.rpc import Peer
from offbeat.trainer.model.adapter_files import finish_adapter_folder
from offbeat.trainer.model.model_files import copy_tokenizer, finish_folder
from offbeat.weight_sync.buckets import Bucket
from offbeat.weight_sync.rank_weights import NO_CHECKSUMS, Sent, Verify, WeightService

P = ParamSpec("P")
T = TypeVar("T")


class LearnerWeights:
    def __init__(
        self,
        job: Job,
        ranks: list[tuple[Peer, Position]],
        awake: Callable[[], contextlib.AbstractAsyncContextManager[None]],
    ) -> None:
        self._job, self._awake, self._timeout_s = job, awake, job.config.run.timeout_s
        self._peers = [peer for peer, _ in ranks]
        # In each stage, one rank gathers the weights from the others and sends them.
        self._stages = [
            [peer for peer, at in ranks if at.pp == stage]
            for stage in range(job.config.parallel.pp)
        ]
        self._senders = [peer for peer, at in ranks if at.leads_stage]
        self._channels = itertools.count()

    def new_channel(self) -> str:
        """A name that keeps one sync's groups, delta base and files apart from another's."""
        return f"sync-{next(self._channels)}"

    async def open_senders(
        self, channel: str, names: list[str], size: int
    ) -> list[tuple[tuple[str, int], list[Bucket]]]:
        """For each stage, its group's address and the buckets that it will send."""
        pairs = zip(self._senders, names, strict=True)
        calls = {p: p.call(WeightService.open_sender, channel, name, size) for p, name in pairs}
        return await all_within(self._timeout_s, calls)

    async def close_senders(self, channel: str, timeout_s: float) -> None:
        """NCCL can't be stopped while a group forms. Such a rank counts as lost."""
        calls = {peer: peer.call(WeightService.close_sender, channel) for peer in self._senders}
        await all_within(timeout_s, calls, "leave a broken sync group within {:g} s")

    async def broadcast(self, channel: str, stages: list[int], verify: Verify) -> list[Sent]:
        peers = [peer for stage in stages for peer in self._stages[stage]]
        return await self._call(peers, WeightService.broadcast, channel, verify)

    async def write_delta(self, channel: str, folder: Path) -> int | None:
        """What changed since the channel's last call. Gives its size, or None if it won't do."""
        with writing(folder):
            folder.mkdir(parents=True)
        calls = {
            peer: peer.call(WeightService.write_delta, channel, f"{folder}/{rank}.safetensors")
            for rank, peer in enumerate(self._peers)
        }
        sizes = await all_within(self._timeout_s, calls)
        return None if None in sizes else sum(filter(None, sizes))

    async def hash_weights(self, verify: Verify) -> list[Sent]:
        return await self._call(self._peers, WeightService.hash_weights, verify)

    async def hash_base(self, verify: Verify) -> Sent:
        (sent,) = await self._call(self._peers[:1], WeightService.hash_base, verify)
        return sent

    async def write(self, folder: Path, verify: Verify) -> list[Sent]:
        """Write the weights as a Hugging Face model folder, or the adapter as a PEFT folder."""
        job = self._job
        shutil.rmtree(folder, ignore_errors=True)
        with writing(folder):
            folder.mkdir(parents=True)
            # Only a colocated learner may be resting. Any other may be training meanwhile.
            async with self._awake() if job.config.engine.colocate else contextlib.nullcontext():
                sent = await self._call(self._peers, WeightService.write, str(folder), verify)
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
        await self._write_model(draft := folder.scratch / "model")
        if self._job.config.lora.rank:
            with writing(draft):
                copy_tokenizer(draft, self._job.model_dir)
        if folder.model.exists():  # of a run that has since been given more steps
            folder.model.rename(folder.scratch / "earlier-model")
        draft.rename(folder.model)

    async def _write_model(self, folder: Path) -> None:
        await self.write(folder, NO_CHECKSUMS)

    async def _call(
        self,
        peers: list[Peer],
        method: Callable[Concatenate[Any, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        return await all_within(
            self._timeout_s, {p: p.call(method, *args, **kwargs) for p in peers}
        )
