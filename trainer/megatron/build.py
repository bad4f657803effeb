"""Build this rank's chunks of a model, with no values in them yet."""

from megatron.core.parallel_state import get_pipeline_model_parallel_rank

from offbeat.trainer.megatron.kernel_admission import admitted_kernels
from offbeat.trainer.megatron.layers.gpt import PolicyModel
from offbeat.trainer.megatron.lora import add_adapters
from offbeat.trainer.megatron.megatron_config import transformer_config, uses_transformer_engine
from offbeat.trainer.megatron.rank_setup import RankSetup
from offbeat.trainer.model.splits import stage_chunks


def build_chunks(setup: RankSetup, is_critic: bool = False) -> list[PolicyModel]:
    """One chunk for each of this rank's virtual pipeline stages, with LoRA adapters if set."""
    model, kernels = setup.model, admitted_kernels(setup, uses_transformer_engine(setup))
    config, stage = transformer_config(setup, kernels), get_pipeline_model_parallel_rank()
    chunks = []
    for index, layers in enumerate(stage_chunks(model, setup.parallel, stage)):
        vp_stage = index if setup.parallel.vpp > 1 else None
        chunks.append(PolicyModel(setup, config, layers, kernels, vp_stage, is_critic))
        if setup.lora.rank:
            add_adapters(chunks[-1], model, setup.lora, setup.train.seed)
    return chunks
