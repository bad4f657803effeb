"""Build this rank's part of a Megatron GPT model."""

import importlib.util
import math

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor

from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.attention import TreeAttention, TreePlan


class PolicyModel(GPTModel):
    """A GPT model that takes explicit positions, and stops before the output layer."""

    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        config = _transformer_config(model, dtype, device)
        tp = config.tensor_model_parallel_size
        super().__init__(
            config,
            _layers(config, device),
            vocab_size=model.vocab_size + -model.vocab_size % tp,
            max_sequence_length=model.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tie_word_embeddings,
            position_embedding_type="none",  # its own RoPE can't restart inside a prefix tree
        )
        self.to(device, dtype)
        self._frequencies = _rope_frequencies(model).to(device)

    def forward(self, tokens: Tensor, positions: Tensor, plan: TreePlan) -> Tensor:
        """Takes [tokens] twice, and gives hidden states: [tokens, 1, hidden size]."""
        hidden = self.embedding(tokens[None], None) if self.pre_process else None
        angles = torch.outer(positions.float(), self._frequencies).repeat(1, 2)[:, None, None]
        return self.decoder(hidden, None, rotary_pos_emb=angles, packed_seq_params=plan)

    @property
    def output_weight(self) -> Tensor:
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight


def _transformer_config(
    model: Architecture, dtype: torch.dtype, device: torch.device
) -> TransformerConfig:
    return TransformerConfig(
        num_layers=model.num_hidden_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.intermediate_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_key_value_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.rms_norm_eps,
        qk_layernorm=model.qk_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths need it, even without experts
        use_cpu_initialization=device.type == "cpu",
        perform_initialization=False,
        # The schedule then neither divides losses nor, with no finalize function, reduces them.
        calculate_per_token_loss=True,
    )


def _layers(config: TransformerConfig, device: torch.device) -> TransformerBlockSubmodules:
    if device.type == "cuda" and importlib.util.find_spec("transformer_engine"):
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            qk_layernorm=config.qk_layernorm
        )
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(
            normalization="RMSNorm", qk_layernorm=config.qk_layernorm
        )
    layer.submodules.self_attention.submodules.core_attention = TreeAttention
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), WrappedTorchNorm)


def _rope_frequencies(model: Architecture) -> Tensor:
    rope = model.rope
    exponents = torch.arange(0, model.head_dim, 2, dtype=torch.float32) / model.head_dim
    frequencies = 1.0 / rope.rope_theta**exponents
    if rope.rope_type == "llama3":
        # Slow waves are stretched by the factor, fast ones kept, and those between are blended.
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        frequencies = torch.lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1))
    return frequencies
