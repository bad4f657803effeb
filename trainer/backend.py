"""What an update needs of its models, whether they are on Megatron's ranks or at a service."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from offbeat.rollout.records import Sequence
from offbeat.trainer.scoring import Scoring


class TrainingBackend(Protocol):
    """`Learner` explains each."""

    has_scores: bool
    peak_flops: float

    def forward(
        self, sequences: list[Sequence], scoring: Scoring, *, keeps_experts: bool = False
    ) -> Tensor: ...

    def forward_backward(
        self,
        sequences: list[Sequence],
        loss: Callable[[list[int], Tensor], Tensor],
        scoring: Scoring,
        is_last: bool = False,
    ) -> dict[str, float]: ...

    def optim_step(self, lr: float, denominator: int) -> float | None:
        """A service may not tell the gradient's norm."""

    def gather(self, rows: Tensor) -> Tensor: ...

    def expert_load(self) -> dict[str, float]: ...


class ModelSet(Protocol):
    @property
    def policy(self) -> TrainingBackend: ...

    @property
    def critic(self) -> TrainingBackend | None: ...

    def reference_scores(self, sequences: list[Sequence], scoring: Scoring) -> Tensor: ...

    def after_step(self, step: int) -> None: ...
