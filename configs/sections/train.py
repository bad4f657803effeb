"""The `train` section: the batches, the optimizer and the learner's kernels."""

from typing import Annotated, Literal

from msgspec import Meta

from offbeat.configs.sections.base import Count, CountOrZero, NonNegative, Section, Share

Recompute = bool | Count | Literal["auto", "selective"]  # mind that True == 1
Kernel = Literal["attention", "logprobs", "swiglu", "rotary", "experts", "deepep"]


class TrainConfig(Section, frozen=True):
    steps: Count = 100
    """Batches to train on."""
    prompts_per_step: Annotated[int, Meta(ge=1, le=65536)] = 32
    """Groups in a batch."""
    minibatches: Count = 1
    """Optimizer updates a batch makes, each on whole groups. Some presets set it."""
    lr: NonNegative = 1e-6
    """Learning rate. [LoRA](#lora) raises the default tenfold."""
    warmup_steps: CountOrZero = 0
    """Steps of linear warm-up."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Or `linear` or `cosine` decay towards 0, after the warm-up."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """Or `sgd`, without momentum."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices, not to norms or biases."""
    max_grad_norm: NonNegative = 1.0
    """0 turns clipping off."""
    seed: CountOrZero = 0
    """Seeds the task order and the sampling."""
    microbatch_tokens: Count | None = None
    """Set it to bound memory. A longer sequence gets a microbatch of its own. Default: 8192 on GPUs
    and 1024 on a CPU, plus the longest shared prefix."""
    share_prefixes: bool = True
    """Compute common prefixes once in a microbatch. The gradient is the same."""
    start_early: bool = True
    """Compute the gradient of finished groups before their batch is whole. It needs one minibatch,
    no colocation, and a method without a critic, a store or batch statistics."""
    skip_flat_groups: bool = True
    """Groups with equal rewards skip the learner, and stay in the denominator. The gradient is the
    same: a method in which they count doesn't skip them."""
    recompute: Recompute = "auto"
    """What the backward pass [computes again](models.md#recompute) to save memory: `true` for every
    layer, a number for so many layers of each chunk, `selective` for the MLPs and experts, or
    `false`. `auto` takes the cheapest that fits a GPU, and on a CPU it is `false`."""
    offload_optimizer: bool = False
    """Keep AdamW's moments, 8 bytes a parameter, in host memory."""
    replay_routing: bool = True
    """In a mixture of experts, the learner uses the experts that the engine chose."""
    transformer_engine: bool | None = None
    """true requires Transformer Engine's layers, and false never uses them. Default: on GPUs, if
    installed."""
    plain_kernels: tuple[Kernel, ...] = ()
    """[Tuned kernels](models.md#kernels) to do without: a list of some of `attention`, `logprobs`,
    `swiglu`, `rotary`, `experts` and `deepep`."""
    fused_attention: bool = False
    """Transformer Engine's attention kernel, in place of torch's. It needs bfloat16."""
    fp8: Literal["tensorwise", "blockwise"] | None = None
    """`tensorwise` or `blockwise` FP8 matrix products. It needs Transformer Engine and bfloat16."""
