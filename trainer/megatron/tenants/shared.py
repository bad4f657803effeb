"""Forward and backward passes for clients that share one base model."""

from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from offbeat.configs.schema import Config
from offbeat.rollout import records
from offbeat.rollout.records import Sequence
from offbeat.trainer.megatron.rank_setup import RankSetup
from offbeat.trainer.megatron.reference import ReferenceModel
from offbeat.trainer.megatron.tenants.losses import summed_loss
from offbeat.trainer.megatron.tenants.records import AdapterSpec, Datum, LossChoice, Scored
from offbeat.trainer.megatron.tenants.tenant import Tenant
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.scoring import CANDIDATES, Scoring


class SharedModel:
    """The frozen base model. Each pass runs with one tenant's adapter attached."""

    def __init__(
        self,
        folder: Path,
        model: Architecture,
        config: Config,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        train = replace(config.train, transformer_engine=False)  # adapters need Megatron's layers
        self._setup = RankSetup(model, train, config.parallel, dtype, device)
        frozen = ReferenceModel(folder, self._setup)
        self._chunks, self._schedule = frozen.chunks, frozen.schedule
        self.kernels = self._chunks[0].kernels

    def new_tenant(self, spec: AdapterSpec) -> Tenant:
        return Tenant(self._chunks, self._setup, spec)

    def run(
        self, tenant: Tenant, data: list[Datum], choice: LossChoice, forward_only: bool
    ) -> Scored:
        """Score this replica's data, and maybe add gradients. Only the last stage has a result."""
        width = max((datum.targets.shape[1] for datum in data), default=1)
        found: dict[int, Tensor] = {}
        totals: list[Tensor] = []

        def loss(members: list[int], scores: Tensor) -> Tensor:
            parts = scores[:, CANDIDATES:].split([len(data[index].tokens) for index in members])
            terms = []
            for index, part in zip(members, parts, strict=True):
                logprobs = part[:, : data[index].targets.shape[1]]
                found[index] = logprobs.detach()
                terms.append(summed_loss(choice, logprobs, data[index]))
            total = torch.stack(terms).sum()
            totals.append(total.detach().clone())
            return total

        packs = self._schedule.packs([_as_sequence(datum, width) for datum in data])
        with tenant.attached(), torch.set_grad_enabled(not forward_only):
            self._schedule.run(packs, Scoring(), loss, forward_only)
        logprobs = [found[index].cpu().numpy() for index in sorted(found)]
        return Scored(logprobs, sum(map(float, totals), 0.0))


def _as_sequence(datum: Datum, width: int) -> Sequence:
    """Make a sequence whose targets are all candidates, since one need not be the next token.

    The token that is added at the end is no input.
    """
    tokens = np.pad(datum.tokens, (0, 1))
    targets = np.pad(datum.targets, [(1, 0), (0, width - datum.targets.shape[1])])
    return Sequence(tokens, {"loss_mask": np.arange(len(tokens)) > 0, records.CANDIDATES: targets})
