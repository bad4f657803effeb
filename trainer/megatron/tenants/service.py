"""The calls that a learner rank serves under `offbeat serve`. torch is imported only inside them.

A failure that one client's files cause is returned and not raised, so that it costs no rank.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from offbeat.runtime.rpc import remote
from offbeat.runtime.service import ComputeService
from offbeat.trainer.megatron.tenants.records import (
    AdamStep,
    AdapterSpec,
    Datum,
    LossChoice,
    Scored,
)

if TYPE_CHECKING:
    from offbeat.trainer.megatron.tenants.shared import SharedModel
    from offbeat.trainer.megatron.tenants.tenant import Tenant


class TenantService(ComputeService):
    """Keeps a LoRA adapter (a tenant) for each client, all on one frozen model."""

    def share(self, model: "SharedModel", stage: int) -> None:
        self._shared, self._stage = model, stage
        self._tenants: dict[str, Tenant] = {}

    @remote
    async def add_tenant(self, name: str, spec: AdapterSpec) -> None:
        self._tenants[name] = await self.compute(self._shared.new_tenant, spec)

    @remote
    async def drop_tenant(self, name: str) -> None:
        del self._tenants[name]

    @remote
    async def run_tenant(
        self, data: list[Datum], name: str, loss: LossChoice, forward_only: bool
    ) -> Scored:
        return await self.compute(self._shared.run, self._tenants[name], data, loss, forward_only)

    @remote
    async def step_tenant(self, name: str, step: AdamStep) -> float:
        return await self.compute(self._tenants[name].optim_step, step)

    @remote
    async def write_tenant(self, name: str, folder: str, with_optimizer: bool) -> str | None:
        """Save a tenant's tensors, as FILE.STAGE for each file. Gives the reason of a failure."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        def write() -> str | None:
            for file, tensors in self._tenants[name].files(with_optimizer).items():
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    return "the weights are no longer finite. Go on from an earlier state."
                try:
                    save_file(tensors, f"{folder}/{file}.{self._stage}")
                except (OSError, SafetensorError) as error:
                    return str(error)
            return None

        return await self.compute(write)

    @remote
    async def load_tenant(self, name: str, folder: str, with_optimizer: bool) -> str | None:
        from safetensors import SafetensorError

        try:
            await self.compute(self._tenants[name].load, Path(folder), with_optimizer)
        except (OSError, RuntimeError, SafetensorError) as error:
            return str(error)
        return None
