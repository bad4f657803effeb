"""The input and output types of the GPU benchmark's sections."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.worker import Worker

# A section yields its figures by name as it gets them, so that a failure keeps the earlier ones.
Results = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Bench:
    """The settings and resources that all sections share."""

    device: torch.device
    overrides: list[str]  # keys of train
    compiles_layers: bool  # whether transformers' layers go through torch.compile
    scratch: Path
    worker: Worker
    deadline_s: float
    kernels: dict[str, dict[str, str]]  # the report's record of the kernels that any section used

    def restart_deadline(self) -> None:
        self.worker.deadline = time.monotonic() + self.deadline_s

    def note_kernels(self, kernels: dict[str, Any]) -> None:
        for kind, known in self.kernels.items():
            known |= kernels[kind]
