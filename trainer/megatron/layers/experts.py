"""A rank's experts as two grouped products. Megatron needs Transformer Engine for that."""

import torch
from torch import Tensor, nn

from offbeat.trainer.kernels.grouped_linear import grouped_linear
from offbeat.trainer.kernels.swiglu import swiglu
from offbeat.trainer.uploads import upload


class GroupedLinear(nn.Module):
    """Its parameters are `weight0`, `weight1` and so on, as in Transformer Engine's layer."""

    def __init__(self, stack: Tensor) -> None:
        super().__init__()
        self._weights = [nn.Parameter(weight) for weight in stack]
        # Megatron's buffers hold parameters in reverse, which leaves these in order there too.
        for expert in reversed(range(len(stack))):
            self.register_parameter(f"weight{expert}", self._weights[expert])

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        return grouped_linear(rows, counts, self._weights)


class GroupedExperts(nn.Module):
    def __init__(
        self, count: int, hidden_size: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = (
            GroupedLinear(torch.empty(count, *shape, dtype=dtype, device=device))
            for shape in ((2 * width, hidden_size), (hidden_size, width))
        )

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """Takes rows sorted by expert, how many each expert has, and the router's weights."""
        if counts.device != rows.device:  # DeepEP counts on the host
            (counts,) = upload([counts], rows.device)
        return self.linear_fc2(swiglu(self.linear_fc1(rows, counts), weights), counts), None
