"""The settings from which a learner rank builds and runs its part of a model."""

from typing import NamedTuple

import torch

from offbeat.configs.sections.lora import LoraConfig
from offbeat.configs.sections.parallel import ParallelConfig
from offbeat.configs.sections.train import TrainConfig
from offbeat.trainer.model.architecture import Architecture


class RankSetup(NamedTuple):
    """A model, how it is trained and split, and where this rank computes."""

    model: Architecture
    train: TrainConfig
    parallel: ParallelConfig
    dtype: torch.dtype
    device: torch.device
    lora: LoraConfig = LoraConfig()
