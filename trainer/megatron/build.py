"""Build this rank's chunks of a model, with no values in them yet."""

import torch
from megatron.core import parallel_state

from offbeat.configs.sections.lora import LoraConfig
from offbeat.configs.sections.parallel import ParallelConfig
from offbeat.configs.sections.train import TrainConfig
from offbeat.trainer.megatron.kernel_admission import admitted_kernels
from offbeat.trainer.megatron.layers.gpt import PolicyModel
from offbeat.trainer.megatron.layers.lora import add_adapters
from offbeat.trainer.megatron.megatron_config import transformer_config, uses_transformer_engine
from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.splits import stage_chunks


def build_chunks(
    model: Architecture,
    train: TrainConfig,
    parallel: ParallelConfig,
    lora: LoraConfig,
    dtype: torch.dtype,
    device: torch.device,
    is_critic: bool = False,
) -> list[PolicyModel]:
    with_engine = uses_transformer_engine(train, lora, device)
    kernels = admitted_kernels(model, train, parallel, dtype, device, with_engine)
    config = transformer_config(model, train, parallel, dtype, device, kernels)
    mine = stage_chunks(model, parallel, parallel_state.get_pipeline_model_parallel_rank())
    chunks = [
        PolicyModel(
            model, config, layers, kernels, turn if parallel.vpp > 1 else None, device, is_critic
        )
        for turn, layers in enumerate(mine)
    ]
    if lora.rank:
        for chunk in chunks:
            add_adapters(chunk, model, lora, train.seed)
    return chunks
