"""What a section of the benchmark is given, and what it gives back."""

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
    device: torch.device
    overrides: list[str]  # keys of train
    compiles_layers: bool  # of transformers
    scratch: Path
    worker: Worker
