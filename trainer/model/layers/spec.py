"""The interface of a kind of attention or MLP: its tensor shapes, costs and engine limits."""

import math
from typing import Any, ClassVar, Literal

from msgspec import Struct

from offbeat.trainer.model.layers.dimensions import Dimensions
from offbeat.trainer.model.layers.microbatch import Footprint, Microbatch

Shapes = dict[str, list[int]]  # by Hugging Face name, in the order in which they are synced
# How tensor parallelism splits a parameter. "groups" is Megatron's QKV, by key-value head.
Split = Literal["whole", "rows", "columns", "groups"]
# By Megatron module: its split, and the Hugging Face modules that it fuses.
Modules = dict[str, tuple[Split, tuple[str, ...]]]


class LayerSpec(Struct, frozen=True):
    """A kind of attention or MLP. The fields of a subclass are the sizes that only it has."""

    def shapes(self, model: Dimensions) -> Shapes:
        """The layer's tensors in a checkpoint."""
        raise NotImplementedError

    def saved_activations(self, model: Dimensions, batch: Microbatch) -> Footprint:
        raise NotImplementedError

    def active_weights(self, model: Dimensions) -> int:
        """The matrix weights that one token is multiplied by."""
        return sum(math.prod(shape) for shape in self.shapes(model).values() if len(shape) == 2)

    def tiny_config(self, model: Dimensions) -> dict[str, Any]:
        """The keys of config.json that shrink the layer's own sizes and keep its features."""
        return {}


class AttentionSpec(LayerSpec, frozen=True, tag_field="kind"):
    """A kind of attention, which a family selects by its tag.

    The tag is the name of two modules: the spec's in this folder, and the one in
    trainer/megatron/layers/ that builds the layer.
    """

    MODULES: ClassVar[Modules]
    HAS_LORA: ClassVar[bool] = False
    HAS_FUSED_ROPE: ClassVar[bool] = False  # our kernel or Transformer Engine's can apply its RoPE

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def split_of(self, module: str) -> Split | None:
        """How the learner and SGLang split a Hugging Face module, if it is one of this layer's."""
        return next((split for split, names in self.MODULES.values() if module in names), None)

    def value_size(self, model: Dimensions) -> int:
        return model.head_dim

    def rotary_size(self, model: Dimensions) -> int:
        return model.head_dim

    def softmax_scale(self, model: Dimensions) -> float:
        """The factor on attention logits. With RoPE on the whole head, it includes YaRN's scale."""
        return model.rope.rotary_scale**2 / math.sqrt(model.head_dim)

    def pair_products(self, model: Dimensions) -> int:
        """The multiplications for one query and one key, over all heads of a layer."""
        return model.num_attention_heads * (model.head_dim + self.value_size(model))

    def cache_elements(self, model: Dimensions, tp: int) -> int:
        """The numbers that each of an engine's `tp` ranks caches for one token in one layer."""
        raise NotImplementedError

    def sglang_fusions(self) -> dict[str, str]:
        """For each Hugging Face module that SGLang fuses with others, the fused module's name."""
        return {}

    def sglang_cpu_limit(self, model: Dimensions) -> str | None:
        """Why SGLang can't run this layer on a CPU, if it can't."""
        return None


def prefixed(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}
