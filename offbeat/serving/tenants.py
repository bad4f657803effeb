"""The server's side of the learner's tenants, which are the clients' LoRA adapters."""

import asyncio
import itertools
import json
import math
from pathlib import Path

import numpy as np

from offbeat.launch.control.learners import Learners
from offbeat.serving.base_model import BaseModel
from offbeat.serving.errors import Failed, Refused
from offbeat.serving.sessions import ClientModel
from offbeat.trainer.megatron.tenants.records import (
    OPTIMIZER_FILE,
    WEIGHTS_FILE,
    AdamStep,
    Datum,
    LossChoice,
    Scored,
)
from offbeat.trainer.megatron.tenants.service import TenantService
from offbeat.trainer.model.adapter_files import join_shards

_SLICE_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 18}  # for each replica


class Tenants:
    """Adds, trains, saves and drops adapters on the learner's ranks, one call at a time, in order.

    No call may be cancelled, or some ranks would enter a collective without the others.
    """

    def __init__(self, base: BaseModel, learners: Learners) -> None:
        self._base, self._learners = base, learners
        self._ids: set[str] = set()
        self._leaving: set[str] = set()
        self._lock = asyncio.Condition()

    async def add(self, model: ClientModel, folder: Path | None, with_optimizer: bool) -> None:
        call, most = self._learners.call, self._base.job.config.serve.max_models
        async with self._lock:
            await self._lock.wait_for(lambda: len(self._ids) < most or not self._leaving)
            if model.id in self._ids:
                raise Refused(f"{model.id} exists already.")
            if len(self._ids) == most:
                raise Refused(
                    f"The server has serve.max_models={most} models. Close a ServiceClient, "
                    "which ends its models."
                )
            await call(TenantService.add_tenant, model.id, model.spec)
            if folder:
                errors = await call(
                    TenantService.load_tenant, model.id, str(folder), with_optimizer
                )
                for error in filter(None, errors):
                    await call(TenantService.drop_tenant, model.id)
                    raise Failed(f"The checkpoint in {folder} can't be read: {error}")
            self._ids.add(model.id)

    def expect_drop(self, model: ClientModel) -> None:
        """Note that a model is leaving, so that a new one waits for its place if none is free."""
        self._leaving.add(model.id)

    async def drop(self, model: ClientModel) -> None:
        async with self._lock:
            self._ids.remove(model.id)
            self._leaving.discard(model.id)
            self._lock.notify_all()
            await self._learners.call(TenantService.drop_tenant, model.id)

    async def run(
        self, model: ClientModel, data: list[Datum], loss: LossChoice, forward_only: bool
    ) -> Scored:
        """Run a batch in slices, so each meets the learner's deadline and others can run too."""
        placement, parts = self._base.job.placement, []
        tokens = sum(len(datum.tokens) for datum in data)
        slices = math.ceil(tokens / placement.dp / _SLICE_TOKENS[placement.device])
        for piece in filter(None, share_out(data, slices)):
            shares = share_out(piece, placement.dp)
            async with self._lock:
                parts += await self._learners.call_replicas(
                    TenantService.run_tenant, shares, model.id, loss, forward_only
                )
        logprobs = [values for part in parts for values in part.logprobs]
        return Scored(logprobs, sum(part.loss for part in parts))

    async def step(self, model: ClientModel, step: AdamStep) -> float:
        async with self._lock:
            return (await self._learners.call(TenantService.step_tenant, model.id, step))[0]

    async def write(self, model: ClientModel, folder: Path, with_optimizer: bool) -> None:
        """Write the model's adapter as a PEFT folder."""
        async with self._lock:
            errors = await self._learners.call(
                TenantService.write_tenant, model.id, str(folder), with_optimizer
            )
        for error in filter(None, errors):
            raise Failed(f"Can't write {folder}: {error}")
        for name in [WEIGHTS_FILE, *[OPTIMIZER_FILE] * with_optimizer]:
            await asyncio.to_thread(join_shards, sorted(folder.glob(f"{name}.*")), folder / name)
        config = self._base.peft_config(model.spec)
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def share_out(data: list[Datum], count: int) -> list[list[Datum]]:
    """Split data into runs of about equal tokens. Neighbours stay together, to share prompts."""
    lengths = np.array([len(datum.tokens) for datum in data])
    middles = (lengths.cumsum() - lengths / 2) / lengths.sum()
    edges = np.searchsorted(middles, np.linspace(0, 1, count + 1))
    return [data[start:end] for start, end in itertools.pairwise(edges)]
