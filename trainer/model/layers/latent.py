"""The spec of DeepSeek's multi-head latent attention (MLA)."""

import math
from typing import Any, ClassVar

from offbeat.trainer.model.layers.dimensions import Dimensions, Size
from offbeat.trainer.model.layers.microbatch import Footprint, Microbatch
from offbeat.trainer.model.layers.spec import AttentionSpec, Modules, Shapes


class Latent(AttentionSpec, frozen=True, tag="latent"):
    """Attention whose keys and values, and often queries, come from a low-rank projection."""

    query_rank: Size | None
    kv_rank: Size
    rotary_dim: Size  # the part of a head that has a position
    value_dim: Size
    interleaved: bool  # rotary pairs are neighbours

    MODULES: ClassVar[Modules] = {
        "query_down": ("whole", ("q_a_proj",)),
        "query_norm": ("whole", ("q_a_layernorm",)),
        "query_up": ("rows", ("q_b_proj",)),
        "query": ("rows", ("q_proj",)),
        "kv_down": ("whole", ("kv_a_proj_with_mqa",)),
        "kv_norm": ("whole", ("kv_a_layernorm",)),
        "kv_up": ("rows", ("kv_b_proj",)),
        "linear_proj": ("columns", ("o_proj",)),
    }

    def shapes(self, model: Dimensions) -> Shapes:
        hidden, heads = model.hidden_size, model.num_attention_heads
        queries = {"q_proj.weight": [heads * model.head_dim, hidden]}
        if rank := self.query_rank:
            queries = {
                "q_a_proj.weight": [rank, hidden],
                "q_a_layernorm.weight": [rank],
                "q_b_proj.weight": [heads * model.head_dim, rank],
            }
        key_and_value = model.head_dim - self.rotary_dim + self.value_dim
        return queries | {
            "kv_a_proj_with_mqa.weight": [self.kv_rank + self.rotary_dim, hidden],
            "kv_a_layernorm.weight": [self.kv_rank],
            "kv_b_proj.weight": [heads * key_and_value, self.kv_rank],
            "o_proj.weight": [hidden, heads * self.value_dim],
        }

    def saved_activations(self, model: Dimensions, batch: Microbatch) -> Footprint:
        heads = model.num_attention_heads
        padded = batch.split(heads * max(model.head_dim, self.value_dim))  # to one size of head
        core = batch.attention(heads, padded, padded, padded, batch.split(heads * self.value_dim))
        # The low-rank inputs are kept before and after their norms.
        ranks = 2 * (self.query_rank or 0) + 2 * self.kv_rank + self.rotary_dim
        low_rank = batch.own_tokens * ranks * batch.element_bytes
        gradient = batch.gradient(heads * self.value_dim * model.hidden_size / batch.tp)
        return Footprint(core.kept + low_rank, core.scratch + gradient)

    def tiny_config(self, model: Dimensions) -> dict[str, Any]:
        sizes = {"kv_lora_rank": 16, "q_lora_rank": self.query_rank and 16, "qk_head_dim": 16}
        parts = ("head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return sizes | dict.fromkeys(parts, 8)

    def value_size(self, model: Dimensions) -> int:
        return self.value_dim

    def rotary_size(self, model: Dimensions) -> int:
        return self.rotary_dim

    def softmax_scale(self, model: Dimensions) -> float:
        rope = model.rope
        mscale = 1.0 if rope.rope_type == "default" else rope.yarn_mscale(rope.mscale_all_dim)
        return mscale**2 / math.sqrt(model.head_dim)

    def cache_elements(self, model: Dimensions, tp: int) -> int:
        return self.kv_rank + self.rotary_dim  # every rank has all of it

    def sglang_fusions(self) -> dict[str, str]:
        fused = ("q_a_proj", "kv_a_proj_with_mqa") if self.query_rank else ()
        return dict.fromkeys(fused, "fused_qkv_a_proj_with_mqa")

    def sglang_cpu_limit(self, model: Dimensions) -> str | None:
        return None if model.rope.rope_type == "yarn" else "runs latent attention only with YaRN"
