"""The spec of multi-head and grouped-query attention."""

import math
from typing import ClassVar

from offbeat.trainer.model.layers.dimensions import Dimensions
from offbeat.trainer.model.layers.microbatch import Footprint, Microbatch
from offbeat.trainer.model.layers.spec import AttentionSpec, Modules, Shapes

_QKV = ("q_proj", "k_proj", "v_proj")


class GroupedQuery(AttentionSpec, frozen=True, tag="grouped_query"):
    """Attention as in Llama, with optional biases and norms on queries and keys."""

    MODULES: ClassVar[Modules] = {
        "linear_qkv": ("groups", _QKV),
        "q_layernorm": ("whole", ("q_norm",)),
        "k_layernorm": ("whole", ("k_norm",)),
        "linear_proj": ("columns", ("o_proj",)),
    }
    HAS_LORA = HAS_FUSED_ROPE = True

    def shapes(self, model: Dimensions) -> Shapes:
        q, kv = (n * model.head_dim for n in (model.num_attention_heads, model.num_key_value_heads))
        shapes = {}
        for name, rows in (("q", q), ("k", kv), ("v", kv)):
            shapes[f"{name}_proj.weight"] = [rows, model.hidden_size]
            if model.qkv_bias:
                shapes[f"{name}_proj.bias"] = [rows]
            if model.qk_norm and name != "v":
                shapes[f"{name}_norm.weight"] = [model.head_dim]
        return shapes | {"o_proj.weight": [model.hidden_size, q]}

    def saved_activations(self, model: Dimensions, batch: Microbatch) -> Footprint:
        heads, groups = model.num_attention_heads, model.num_key_value_heads
        tp, cp, own_groups = batch.tp, batch.cp, max(1, groups // batch.tp)
        query = batch.split(heads * model.head_dim)
        # Context-parallel ranks that share a key-value head each get it.
        key = batch.split(tp * math.lcm(own_groups, cp) * model.head_dim)
        rows = (heads + 2 * groups) * model.head_dim
        # Keys and values are views of the fused projection, and keep all of it alive. With fewer
        # key-value heads than ranks, Megatron gathers it whole.
        projection = batch.split(rows) * (tp if groups < tp else 1) * (model.qk_norm or cp == 1)
        core = batch.attention(heads, query, key, key * (cp > 1), query)
        before_norm = query * (model.qk_norm and own_groups > 1)  # or else they are a view too
        adapters = batch.adapter(3, rows / tp) + batch.adapter(1, model.hidden_size)
        scratch = core.scratch + batch.gradient(rows * model.hidden_size / tp)
        return Footprint(core.kept + projection + before_norm + adapters, scratch)

    def cache_elements(self, model: Dimensions, tp: int) -> int:
        return 2 * max(1, model.num_key_value_heads // tp) * model.head_dim

    def sglang_fusions(self) -> dict[str, str]:
        return dict.fromkeys(_QKV, "qkv_proj")
