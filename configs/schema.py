"""Every config key, with its type, limits, default and meaning. reference.py puts them in docs."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, field

from offbeat.configs.embedding import DEFAULT_EMBEDDING, Ranking
from offbeat.configs.method_schema import MethodConfig
from offbeat.configs.section import (
    Count,
    CountOrZero,
    NonNegative,
    Number,
    Portion,
    Positive,
    Samples,
    Seconds,
    Section,
    Share,
    Text,
)

Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION, MLP = get_args(Projection)[:4], get_args(Projection)[4:]
Recompute = bool | Count | Literal["auto", "selective"]  # mind that True == 1
Kernel = Literal["attention", "logprobs", "swiglu", "rotary", "experts", "deepep"]
Sources = Text | Annotated[list[Text], Meta(min_length=1)]


class ModelConfig(Section, frozen=True):
    path: Text | None = None
    """Hub name or folder of a [supported model](models.md) in safetensors. Default: required."""
    url: Text | None = None
    """An OpenAI-style server to [evaluate](evaluation.md#the-model). `model.path` is then its name
    for the model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`float32` or `bfloat16`; `auto` is bfloat16 on GPUs and float32 on a CPU."""


class DataConfig(Section, frozen=True):
    train: Sources | dict[Text, Sources] | None = None
    """A source, a list of them, or a mapping from set name to sources. Data smaller than a batch
    repeats. Default: required."""
    weights: dict[Text, Positive] = field(default_factory=dict)
    """A weight for each named set, to [mix them](data-and-rewards.md#several-sets)."""
    rewards: dict[Text, Text] = field(default_factory=dict)
    """A mapping from set name to that set's own reward."""
    eval: Text | list[Text] | dict[Text, Sources] | None = None
    """A source, a list with one set for each, or a mapping from set name to sources."""
    eval_fraction: Share = 0.0
    """Share of the training prompts to hold out, as the set `held_out`."""
    eval_split: Literal["hash", "sample"] = "hash"
    """How they are chosen. With `hash`, each prompt decides for itself, so other rows may come and
    go. `sample` draws an exact count. A stored run keeps its own."""
    prompt_key: Text | None = None
    """The prompt's column. Default: found."""
    answer_key: Text | None = None
    """The answer's column. Default: found."""
    multiple_choice: bool = False
    """Add the row's [options](data-and-rewards.md#columns) to its prompt, and make the answer a
    letter."""
    system_prompt: str | None = None
    """Added to prompts that have no system message."""
    prompt_template: Text | None = None
    """Text with `{prompt}` or other `{column}` fields, for the last message."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Passed to the chat template."""
    max_prompt_tokens: Count | None = None
    """Skip and count longer prompts, or for SFT and DPO, longer examples."""
    shuffle: bool = True
    """Shuffle the tasks in each epoch."""
    replay: Text | None = None
    """An earlier run's folder, to [train on again](run-folder.md#replay)."""
    min_reward: Number = 1.0
    """Of the episodes that `method=sft` [takes from a run](methods.md#supervised-fine-tuning)."""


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


class LoraConfig(Section, frozen=True):
    rank: Annotated[int, Meta(ge=0, le=4096)] = 0
    """Train adapters of this rank, and freeze the model. With 0 the whole model trains."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by alpha / rank."""
    targets: list[Projection] = field(default_factory=list)
    """A list of some of `q_proj`, `k_proj`, `v_proj`, `o_proj`, `gate_proj`, `up_proj` and
    `down_proj`. A model with experts takes only the first four. Default: all."""


class RolloutConfig(Section, frozen=True):
    samples_per_prompt: Samples = 8
    """Episodes in a group, at least 2 for a group baseline. Some presets set it."""
    max_new_tokens: Count = 512
    """Token budget of an episode."""
    max_context_tokens: Count | None = None
    """The longest that one call's prompt and reply may be. Default: the model's context."""
    max_turns: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """Model calls in an episode. Default: 100."""
    keep_reasoning: bool = True
    """Earlier turns keep their reasoning in the context. With false, each such turn starts a
    branch."""
    score_errors: bool = False
    """Score an episode whose agent raised after a model call, and don't fail it."""
    temperature: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    """The learner scores at this temperature too."""
    top_p: Portion = 1.0
    """Log-probs are taken before this cut, on both sides."""
    actors: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """Actor processes. Default: [as many as the engines keep busy](architecture.md#actors)."""
    timeout_s: Seconds = 3600.0
    """An episode fails if its generation, or its agent, takes longer."""
    reward_timeout_s: Seconds = 60.0
    """An episode fails if its reward takes longer."""
    reward_workers: Annotated[int, Meta(ge=1, le=1024)] = 8
    """The most processes that an actor starts for a plain reward."""
    max_failure_rate: Share = 0.5
    """The run stops if more of the recent episodes fail."""


class HarnessConfig(Section, frozen=True):
    tools: Text | None = None
    """For `agent=react`: `FILE.py:NAME`, a function or a list of [catalog entries](catalog.md)."""
    catalog: Ranking = "none"
    """`bm25`, `semantic` or `hybrid` shows only the relevant ones."""
    embedding: Text = DEFAULT_EMBEDDING
    """For `semantic` and `hybrid`: a hub name or a folder."""
    command: Text | None = None
    """For `agent=command`: a shell command."""
    env_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the environment's class, or skyrl-gym's `env_config`."""

    @property
    def embeds(self) -> bool:
        return self.catalog in ("semantic", "hybrid")


class JudgeConfig(Section, frozen=True):
    url: Text | None = None
    """For `reward=judge`: an OpenAI-style base URL. Its key goes in `OFFBEAT_JUDGE_API_KEY`."""
    model: Text | None = None
    """The judge's name at that URL."""
    rubric: Text | None = None
    """What the judge should ask of a response. Default: is it correct and complete?."""


class SandboxConfig(Section, frozen=True):
    kind: Literal["local", "apptainer", "docker", "daytona", "modal"] = "local"
    """Or `apptainer`, `docker`, `daytona` or `modal`."""
    image: Text | None = None
    """For rows without a `sandbox_image`."""
    mounts: list[Text] = field(default_factory=list)
    """Files and folders of the node to show, read-only."""
    timeout_s: Seconds = 30.0
    """For one command."""
    memory_mb: Annotated[int, Meta(ge=32, le=2**24)] = 2048
    """For all of a sandbox's processes."""
    disk_mb: Annotated[int, Meta(ge=1, le=2**24)] = 1024
    """For its files."""
    processes: Annotated[int, Meta(ge=8, le=65536)] = 128
    """With their threads."""
    output_kb: Annotated[int, Meta(ge=1, le=16384)] = 64
    """For each of a command's streams."""
    warm: Annotated[int, Meta(ge=0, le=4096)] = 2
    """Sandboxes that each actor keeps ready."""
    max_per_node: Annotated[int, Meta(ge=1, le=65536)] = 32
    """More episodes wait."""


class EvalConfig(Section, frozen=True):
    every: CountOrZero = 0
    """Steps between evaluations. The end is always evaluated."""
    at_start: bool = True
    """Evaluate the starting model too."""
    engines: Annotated[int, Meta(ge=0, le=4096)] = 0
    """How many of the run's engines only evaluate. Without any, an evaluation holds back the next
    sync."""
    samples_per_prompt: Samples = 1
    """Samples for the mean and for pass@k."""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """Of evaluations, where 0 is greedy. Default: 0 for one sample, else the rollout's."""
    top_p: Portion = 1.0
    """Of evaluations."""
    max_new_tokens: Count | None = None
    """Token budget of an evaluated episode. Default: the rollout's."""
    pass_reward: Number = 1.0
    """A sample passes with this reward or more."""


class EngineConfig(Section, frozen=True):
    kind: Literal["embedded", "sglang"] = "embedded"
    """Set by the group."""
    count: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """Engines to start. Default: 1 + `eval.engines`, one more for a teacher, or as many as the free
    GPUs hold."""
    tp: Count = 1
    """Tensor parallelism of each SGLang server."""
    ep: Count = 1
    """Expert parallelism of each SGLang server. It must divide `engine.tp`."""
    colocate: bool = False
    """SGLang and the learner share all GPUs, and take turns with the memory."""
    nodes: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """Nodes that each SGLang server spans. Default: the fewest that hold `engine.tp`."""
    python: Text | None = None
    """The interpreter that has SGLang. Default: this interpreter."""
    urls: list[Text] = field(default_factory=list)
    """SGLang servers that run already."""
    args: list[str] = field(default_factory=list)
    """Further SGLang flags. The embedded engine takes `--max-total-tokens` and
    `--max-running-requests` (256 on a GPU, 64 on a CPU)."""
    max_episodes: Count = 512
    """Episodes in flight on one engine."""
    nice: Annotated[int, Meta(ge=0, le=19)] = 0
    """The embedded engine's niceness. Above 0 it gives way to the learner on shared cores, and to
    other jobs too."""


class ParallelConfig(Section, frozen=True):
    tp: Count = 1
    """Tensor parallelism. It must divide the attention heads."""
    pp: Count = 1
    """Pipeline stages."""
    vpp: Count = 1
    """Chunks of layers on each stage, which the schedule interleaves. It needs `parallel.pp` above
    1."""
    cp: Count = 1
    """Context parallelism, by all-to-all over attention heads. tp·cp must divide the heads."""
    ep: Count = 1
    """Ranks that share out a layer's experts. It must divide tp·cp·dp and the number of experts."""
    dp: Annotated[int, Meta(ge=1, le=65536)] | None = None
    """Replicas. Under torchrun it follows from the number of processes. Default: the fewest that
    `parallel.ep` allows."""
    sp: bool = True
    """With `parallel.tp` above 1, also split norms and residuals by token. A mixture of experts
    needs it."""
    stage_layers: list[Count] = field(default_factory=list)
    """The layers of each of the pp·vpp chunks, in the model's order. Default: as even as can be."""
    overlap_grad_reduce: bool = False
    """Reduce gradients over replicas during the last backward pass."""


class StalenessConfig(Section, frozen=True):
    max_lag: Annotated[int, Meta(ge=0, le=1024)] = 1
    """The most versions that a trained token may be behind. 0 is synchronous."""
    overdue: Literal["wait", "mask"] = "wait"
    """A step waits for a group that is due. With `mask` it doesn't, and the group trains later on
    [its tokens within the bound](architecture.md#overdue-groups)."""
    max_kl: Positive | None = None
    """[Lower the working lag](architecture.md#the-governor) while `mismatch/kl` is above this."""
    allow_uncorrected: bool = False
    """For ablations: accept a method that doesn't correct for lag."""


class SyncConfig(Section, frozen=True):
    transport: Literal["auto", "broadcast", "delta", "disk"] = "auto"
    """[`broadcast`, `delta` or `disk`](engines.md#syncs). `auto` is `broadcast`, but `disk` with
    LoRA and where learner and engine may share a GPU."""
    bucket_mb: Annotated[float, Meta(gt=0, le=16384)] | None = None
    """What is gathered, received or written to a file at a time. A larger tensor goes alone.
    Default: 512 on GPUs, 64 on a CPU."""
    pause: Literal["retract", "in_place"] = "retract"
    """Running requests recompute their cache after a sync. With `in_place` they keep it."""
    verify_every: Count = 8
    """Each tensor's checksum is compared once in this many syncs. The first two compare all."""


class RunConfig(Section, frozen=True):
    dir: Text | None = None
    """[The run folder](run-folder.md). The run that it holds [resumes](checkpoints.md#resuming).
    Default: `runs/DATE_TIME_PID`."""
    record: Literal["sample", "all"] = "sample"
    """Record about 4 MB of whole groups a step, or `all`."""
    trace: bool = False
    """Write a [timeline](run-folder.md#tracejson) of all roles."""
    stall_timeout_s: Annotated[float, Meta(ge=2, le=1e7)] = 120.0
    """A process is [lost](checkpoints.md#recovery) if it answers no ping for this long. Also the
    deadline for one bucket of a sync."""
    timeout_s: Seconds = 1800.0
    """Deadline for start-up, for an update, for a sync, for a save and for an engine's control
    call."""


class LogConfig(Section, frozen=True):
    sinks: list[Literal["tensorboard", "wandb", "mlflow"]] = field(default_factory=list)
    """Any of `tensorboard`, `wandb` and `mlflow`, which [get the metrics
    too](watching.md#tensorboard-wb-and-mlflow)."""
    project: Text = "offbeat"
    """The W&B project, and the MLflow experiment."""


class LauncherConfig(Section, frozen=True):
    kind: Literal["local", "ray"] = "local"
    """Set by the group."""
    address: Text | None = None
    """A Ray cluster to join: `auto`, or its head's `HOST:PORT`. Default: a new cluster."""
    interface: Text | None = None
    """The network interface to serve on, on every node. Default: loopback on one machine."""


class CheckpointConfig(Section, frozen=True):
    every: CountOrZero = 0
    """Steps between [checkpoints](checkpoints.md), or 0 for never."""
    minutes: Annotated[float, Meta(ge=0, le=1e6)] = 15.0
    """Time between checkpoints, or 0 for never."""
    keep: CountOrZero = 2
    """How many of the last to keep. 0 turns all checkpoints off."""
    keep_best: bool = True
    """Also save each evaluated step, and keep the best."""


class RecoveryConfig(Section, frozen=True):
    restarts: CountOrZero = 5
    """Restarts of the learner in one command."""
    replacements: CountOrZero = 3
    """Replacements of one engine or actor in a row, with no step between."""


class ServeConfig(Section, frozen=True):
    host: Text = "127.0.0.1"
    """The address to listen on. `0.0.0.0` is every interface."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    """With 0, a free one."""
    model_name: Text | None = None
    """The `base_model` that clients ask for. They load its tokenizer, so for a local folder give
    the hub name. Default: `model.path`."""
    max_rank: Annotated[int, Meta(ge=1, le=4096)] = 64
    """The highest rank of an adapter. SGLang sets memory aside for it."""
    max_models: Annotated[int, Meta(ge=1, le=4096)] = 16
    """Adapters in training at once."""
    max_snapshots: Count = 32
    """Unnamed samplers that a session keeps: those that it used last."""
    session_timeout_s: Annotated[float, Meta(ge=1, le=1e7)] = 300.0
    """A silent session ends after this. The SDK sends a heartbeat every 10 s."""


class ImproveConfig(Section, frozen=True):
    adapter: Text | None = None
    """`code_repair`, `gui`, `protocols`, `reactions` or `FILE.py:CLASS`."""
    args: dict[str, Any] = field(default_factory=dict)
    """For the adapter's constructor."""
    dev_fraction: Share = 0.2
    """The share of tasks that judge each round, unless `data.eval.dev` and `data.eval.test` name
    files."""
    test_fraction: Share = 0.2
    """The share that is played once, at the end."""
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 3
    """Up to 1,000."""
    budget: Annotated[int, Meta(ge=1, le=1_000_000)] = 256
    """The most real evaluations that a round explores with. Scoring is extra, and `--dry-run`
    counts it."""
    turns: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """The most steps of an episode. Default: the adapter's."""
    candidates: Samples = 8
    """Replies that the policy samples for a state."""
    select: Samples = 1
    """Candidates that are evaluated at each turn while exploring."""
    guidance: NonNegative = 2.0
    """The world model's weight beside the policy's log-probability. With 0 there is no world
    model."""
    epochs: Annotated[int, Meta(ge=1, le=1000)] = 2
    """Passes of the policy over what it learns from."""
    min_gain: Positive = 0.02
    """The gain in mean development score, in the score's own unit, that a round or a world model
    needs."""
    significance: Portion = 0.05
    """The largest p-value at which a round is promoted."""
    max_cost_ratio: Positive = 1.2
    """The most that an episode's mean cost may grow by in a promoted round."""
    at_once: Annotated[int, Meta(ge=1, le=1024)] = 4
    """Evaluations that run together."""
    timeout_s: Seconds = 600.0
    """For one call of the adapter."""


class Config(Section, frozen=True):
    backend: Literal["megatron", "tinker"] = "megatron"
    """Or `tinker`, to [train on a Tinker service](tinker.md#training-on-a-service)."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = field(default_factory=DataConfig)
    reward: Text = "number"
    """A [built-in reward](data-and-rewards.md#built-in-rewards), or `FILE.py:FUNCTION`, a reward or
    an evaluator."""
    agent: Text | None = None
    """`chat`, `react`, `bash`, `command` or `FILE.py:FUNCTION`. Without one, an episode is one
    turn."""
    env: Text | None = None
    """`skyrl` or `FILE.py:CLASS`. It implies `reward=env`."""
    harness: HarnessConfig = field(default_factory=HarnessConfig)
    judge: JudgeConfig = JudgeConfig()
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    train: TrainConfig = TrainConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    method: MethodConfig = field(default_factory=MethodConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    staleness: StalenessConfig = StalenessConfig()
    sync: SyncConfig = SyncConfig()
    launcher: LauncherConfig = LauncherConfig()
    run: RunConfig = RunConfig()
    log: LogConfig = field(default_factory=LogConfig)
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    serve: ServeConfig = ServeConfig()
    improve: ImproveConfig = field(default_factory=ImproveConfig)

    @property
    def is_online(self) -> bool:
        """Engines sample what it trains on."""
        return not (self.data.replay or self.method.is_supervised)

    @property
    def has_agent(self) -> bool:
        """Also the built-in one that plays an environment."""
        return bool(self.agent or self.env)

    @property
    def spare_engines(self) -> int:
        """Of those that the run starts, the ones that sample nothing for training."""
        teacher = self.method.teacher
        return self.eval.engines + bool(teacher.path and not teacher.url) if self.is_online else 0
