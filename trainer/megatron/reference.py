"""The model that a KL term pulls towards: the starting one, or an average that follows."""

import dataclasses
from pathlib import Path

import torch
from torch import Tensor

from offbeat.configs.schema import Config
from offbeat.configs.sections.lora import LoraConfig
from offbeat.trainer.megatron.build import build_chunks
from offbeat.trainer.megatron.offload import Parked
from offbeat.trainer.megatron.schedule import Schedule
from offbeat.trainer.megatron.weights.state import TrainingState
from offbeat.trainer.megatron.weights.transfer import StageWeights
from offbeat.trainer.model.architecture import Architecture


class Reference:
    """It has the learner's layout, and neither gradients nor an optimizer."""

    def __init__(
        self,
        folder: Path,
        model: Architecture,
        config: Config,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        chunks = build_chunks(model, config.train, config.parallel, LoraConfig(), dtype, device)
        for chunk in chunks:
            chunk.requires_grad_(False)
        weights = StageWeights(chunks, model, LoraConfig())
        weights.load(folder)
        self.schedule = Schedule(chunks, model, config.train, config.parallel, device)
        self._weights = [weight for weight, _ in weights.trained]
        self._parked: Parked | None = None
        self.state: TrainingState | None = None  # a frozen one is read from the folder again
        if config.method.reference.kind == "bema":  # both of these stay in host memory
            self._start = [weight.to("cpu", copy=True) for weight in self._weights]
            self._average = [start.to(torch.float32, copy=True) for start in self._start]
            averages = [
                (average, dataclasses.replace(binding, key=f"average.{binding.key}"))
                for average, (_, binding) in zip(self._average, weights.trained, strict=True)
            ]
            self.state = TrainingState([*weights.trained, *averages], None)

    @torch.no_grad()
    def follow(self, policy: list[Tensor], step: int) -> None:
        rate, lead = (10 + step) ** -0.5, (10 + step) ** -0.2
        for weight, start, average, theirs in zip(
            self._weights, self._start, self._average, policy, strict=True
        ):
            now = theirs.to("cpu", torch.float32)
            weight.copy_(average.lerp_(now, rate) + lead * (now - start))

    def rest(self) -> None:
        self._parked = self._parked or Parked(self._weights, zeros=[])

    def wake(self) -> None:
        if self._parked:
            self._parked.bring_back()
            self._parked = None
