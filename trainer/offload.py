"""Keep state in host memory: Adam's moments always, or all of it while an engine has the GPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTS = ("exp_avg", "exp_avg_sq")

_HOST = "cpu"


class OffloadedAdamW(torch.optim.AdamW):
    """A parameter's moments visit its device for its update, and go back."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)

    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state |= {kind: torch.zeros_like(parameter, device="cpu") for kind in MOMENTS}
            state["step"] = parameter.new_zeros(())
        mean, square = (state[kind].to(parameter.device, copy=True) for kind in MOMENTS)
        beta1, beta2 = group["betas"]
        options = {
            name: group[name]
            for name in ("lr", "weight_decay", "eps", "fused", "amsgrad", "maximize")
        }
        adamw(
            [parameter],
            [grad],
            [mean],
            [square],
            [],
            [state["step"]],
            beta1=beta1,
            beta2=beta2,
            **options,
        )
        for kind, value in zip(MOMENTS, (mean, square), strict=True):
            state[kind].copy_(value)


class Parked:
    """Tensors whose device memory is freed. They and all their views come back in place."""

    def __init__(self, kept: Iterable[Tensor], zeros: Iterable[Tensor]) -> None:
        self._parked: list[tuple[torch.UntypedStorage, int, Tensor | None]] = []
        for tensors, has_values in ((kept, True), (zeros, False)):
            for tensor in tensors:
                storage = tensor.untyped_storage()
                if tensor.device.type != _HOST and (size := storage.nbytes()):
                    values = _bytes(storage).to("cpu", copy=True) if has_values else None
                    self._parked.append((storage, size, values))
                    storage.resize_(0)
        torch.cuda.empty_cache()

    def bring_back(self) -> None:
        while self._parked:
            storage, size, values = self._parked.pop()
            storage.resize_(size)
            if values is None:
                _bytes(storage).zero_()
            else:
                _bytes(storage).copy_(values)


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
