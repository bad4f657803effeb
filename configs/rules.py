"""Rules between keys. Those that need the model or the machine are in launch/preflight.py."""

import re
from urllib.parse import urlsplit

from msgspec.structs import replace

from offbeat.configs.errors import ConfigError
from offbeat.configs.method_rules import check_method
from offbeat.configs.schema import Config
from offbeat.configs.sections.base import Section
from offbeat.configs.sections.engine import EngineConfig
from offbeat.configs.sections.eval import EvalConfig
from offbeat.configs.sections.lora import ATTENTION, MLP, LoraConfig
from offbeat.configs.sections.parallel import ParallelConfig
from offbeat.configs.sections.staleness import StalenessConfig
from offbeat.configs.sections.train import TrainConfig

# SGLang flags that the run itself sets or depends on, with what to use instead.
_RESERVED_FLAGS = {
    "--model-path": "model.path",
    "--model": "model.path",
    "--dtype": "model.dtype",
    "--tp-size": "engine.tp",
    "--tp": "engine.tp",
    "--tensor-parallel-size": "engine.tp",
    "--dp-size": "engine.count",
    "--dp": "engine.count",
    "--data-parallel-size": "engine.count",
    "--pp-size": "engine.tp",
    "--pipeline-parallel-size": "engine.tp",
    "--ep-size": "engine.ep",
    "--ep": "engine.ep",
    "--expert-parallel-size": "engine.ep",
    "--enable-lora": "lora.rank",
    "--max-lora-rank": "lora.rank",
    "--lora-paths": "lora.rank",
    "--lora-target-modules": "lora.targets",
    "--enable-memory-saver": "engine.colocate",
    "--enable-return-routed-experts": "train.replay_routing",
    "--custom-weight-loader": "sync.transport",
    "--nnodes": "engine.nodes",
    "--node-rank": "engine.nodes",
    "--dist-init-addr": "engine.nodes",
    "--host": "engine.urls with a server of your own",
    "--port": "engine.urls with a server of your own",
    "--api-key": "engine.urls with a server of your own",
    "--admin-api-key": "engine.urls with a server of your own",
}
# With these, an engine would no longer hold the tensors that a sync sends and compares.
_REFUSED_FLAGS = {
    "--quantization": "quantises weights",
    "--modelopt-quant": "quantises weights",
    "--quantize-and-serve": "quantises weights",
    "--enable-eplb": "moves experts between ranks",
    "--ep-num-redundant-experts": "moves experts between ranks",
    "--init-expert-location": "moves experts between ranks",
}
_LEARNER_KEYS = (
    "optimizer",
    "microbatch_tokens",
    "share_prefixes",
    "offload_optimizer",
    "transformer_engine",
    "plain_kernels",
    "fused_attention",
    "fp8",
)
EMBEDDED_FLAGS = ("--max-total-tokens", "--max-running-requests")


def check_rules(config: Config) -> None:
    data, train = config.data, config.train
    if config.model.path is None:
        raise ConfigError(
            "model.path is not set. Give a hub name or a folder, or try recipe=quickstart."
        )
    if config.model.url:
        raise ConfigError("model.url is for `offbeat eval`. Training needs the weights: unset it.")
    if not data.train and data.replay is None:
        raise ConfigError("data.train is not set. Give a file, a hub data set or builtin:largest.")
    if train.minibatches > train.prompts_per_step and not data.replay:
        raise ConfigError(
            f"train.minibatches={train.minibatches} exceeds train.prompts_per_step="
            f"{train.prompts_per_step}, and a minibatch holds whole groups. Change one of them."
        )
    if config.eval != EvalConfig() and not (data.eval or data.eval_fraction):
        raise ConfigError(
            "Keys of eval are set, with no data. Set data.eval or data.eval_fraction."
        )
    _check_eval_sampling(config.eval)
    if config.sync.transport in ("delta", "disk") and config.sync.pause == "in_place":
        raise ConfigError("sync.pause=in_place needs sync.transport=broadcast.")
    if config.checkpoint.every and not config.checkpoint.keep:
        raise ConfigError("checkpoint.keep=0 turns checkpoints off. Unset it or checkpoint.every.")
    if config.launcher.address and config.launcher.kind != "ray":
        raise ConfigError("launcher.address is a Ray cluster's. Add launcher=ray.")
    # A recording brings its own lag, with which this is checked again.
    check_method(replace(config, staleness=StalenessConfig(0)) if data.replay else config)
    if config.method.teacher.url:
        check_url(config.method.teacher.url, "method.teacher.url", "SGLANG_API_KEY")
    if train.offload_optimizer and train.optimizer == "sgd":
        raise ConfigError(
            "train.offload_optimizer=true moves Adam's moments, and train.optimizer=sgd has none. "
            "Unset one of them."
        )
    if train.optimizer == "sgd" and changed(train, "betas"):
        raise ConfigError("train.betas has no effect with train.optimizer=sgd. Unset one of them.")
    if config.lora.rank and changed(config.sync, "verify_every"):
        raise ConfigError("sync.verify_every has no effect on adapters, which go as files.")
    if not config.lora.rank:
        for name in changed(config.lora, "alpha", "targets"):
            raise ConfigError(f"lora.{name} has no effect with lora.rank=0. Add lora.rank=16.")
    elif config.sync.transport in ("broadcast", "delta") or config.sync.pause == "in_place":
        raise ConfigError(
            "With lora.rank set, engines load each adapter from the run folder and never pause. "
            "Leave sync.transport and sync.pause at their defaults."
        )
    if len(set(config.lora.targets)) < len(config.lora.targets):
        raise ConfigError("lora.targets names a projection twice.")
    if not (config.staleness.max_lag or data.replay):
        for name in changed(config.staleness, "overdue", "max_kl"):
            raise ConfigError(f"staleness.{name} has no effect at staleness.max_lag=0. Raise that.")
    if config.spare_engines:
        _check_spare_engines(config)
    if changed(config.log, "project") and not {"wandb", "mlflow"} & {*config.log.sinks}:
        raise ConfigError("log.project has no effect. Add log.sinks=[wandb] or [mlflow].")
    for command, section in (("serve", config.serve), ("improve", config.improve)):
        for name in changed(section, *section.__struct_fields__):
            raise ConfigError(f"{command}.{name} is for `offbeat {command}`. Unset it.")
    if config.backend == "tinker":
        _check_tinker_backend(config)
    _check_layout(config.parallel)
    _check_kernels(config)
    check_engine_keys(config.engine)
    if config.engine.colocate:
        _check_colocation(config)


def check_serve_rules(config: Config) -> None:
    """For `offbeat serve`, which passes over the keys that only a run reads."""
    if config.model.path is None:
        raise ConfigError("model.path is not set. Give a hub name or a folder.")
    unserved = [f"engine.{name}" for name in changed(config.engine, "urls", "colocate")]
    unserved += [f"model.{name}" for name in changed(config.model, "url")]
    unserved += changed(config, "backend")
    for key in [*unserved, *filter(None, [needs_transformer_engine(config.train)])]:
        raise ConfigError(f"`offbeat serve` doesn't work with {key}. Unset it.")
    if config.lora.rank:
        raise ConfigError("Each client chooses its rank. Unset lora.rank, or see serve.max_rank.")
    if config.launcher.address and config.launcher.kind != "ray":
        raise ConfigError("launcher.address is a Ray cluster's. Add launcher=ray.")
    _check_whole_parts(config.lora)
    _check_layout(config.parallel)
    check_engine_keys(config.engine)


def _check_whole_parts(lora: LoraConfig) -> None:
    if set(lora.targets) not in (set(), {*ATTENTION}, {*MLP}, {*ATTENTION, *MLP}):
        raise ConfigError(
            f"The Tinker API adapts all of [{','.join(ATTENTION)}] or none, and likewise "
            f"[{','.join(MLP)}]. Change lora.targets."
        )


def _check_tinker_backend(config: Config) -> None:
    if not config.lora.rank:
        raise ConfigError("backend=tinker trains only adapters. Unset lora.rank=0.")
    _check_whole_parts(config.lora)
    theirs = {
        "model": ["dtype"],
        "lora": ["alpha"],
        "eval": ["engines"],
        # Earlier runs have stored recompute=false, which was the default.
        "train": [*_LEARNER_KEYS, *["recompute"] * bool(config.train.recompute)],
        "parallel": config.parallel.__struct_fields__,
        "launcher": config.launcher.__struct_fields__,
        "engine": [name for name in config.engine.__struct_fields__ if name != "max_episodes"],
    }
    for section, names in theirs.items():
        for name in changed(getattr(config, section), *names):
            raise ConfigError(
                f"With backend=tinker the service computes, so {section}.{name} has no effect. "
                "Unset it."
            )
    if config.rollout.temperature != 1:
        raise ConfigError(
            "backend=tinker scores tokens at temperature 1. Unset rollout.temperature."
        )
    method = config.method
    lacking = {
        "a critic": method.has_critic,
        "a teacher": method.teacher.path,
        "a reference that moves": method.reference.kind == "bema",
        "a choice of experts to replay": method.routing != "auto",
        "the probabilities of all tokens": method.entropy.is_used
        or method.select.top_entropy
        or method.credit.kind == "token_baseline",
    }
    for part in filter(lacking.get, lacking):
        raise ConfigError(f"method={method.name} needs {part}, which backend=tinker can't give.")


def check_eval_rules(config: Config) -> None:
    """For `offbeat eval`, which passes over the keys that only training reads."""
    data, engine = config.data, config.engine
    if config.model.path is None:
        raise ConfigError(
            "model.path is not set. Give a hub name, a folder, a run or a checkpoint, or with "
            "model.url, the name that the server knows the model by."
        )
    if not (data.eval or (data.train and data.eval_fraction)):
        raise ConfigError(
            "data.eval is not set. Give a file, or a benchmark such as benchmark=gsm8k."
        )
    if config.backend == "tinker":
        raise ConfigError("`offbeat eval` has no backend=tinker. Unset it, or see model.url.")
    if engine.urls:
        raise ConfigError("To evaluate on a server that runs already, set model.url=URL/v1.")
    _check_eval_sampling(config.eval)
    if not config.model.url:
        check_engine_keys(engine)
        return
    check_url(config.model.url, "model.url", "OFFBEAT_MODEL_API_KEY")
    unused = [f"data.{name}" for name in changed(data, "chat_template_kwargs", "max_prompt_tokens")]
    unused += [f"rollout.{name}" for name in changed(config.rollout, "max_context_tokens")]
    for key in unused:
        raise ConfigError(f"{key} has no effect with model.url, whose server does the tokenising.")


def _check_eval_sampling(config: EvalConfig) -> None:
    if config.samples_per_prompt > 1 and config.temperature == 0:
        raise ConfigError(
            "eval.temperature=0 would make all of eval.samples_per_prompt the same. "
            "Raise it, or take one sample."
        )


def needs_transformer_engine(train: TrainConfig) -> str | None:
    """The setting that can't be honoured without it, if any."""
    if train.fp8:
        return f"train.fp8={train.fp8}"
    if train.fused_attention:
        return "train.fused_attention=true"
    return "train.transformer_engine=true" if train.transformer_engine else None


def _check_kernels(config: Config) -> None:
    train = config.train
    if not (setting := needs_transformer_engine(train)):
        return
    if train.transformer_engine is False:
        raise ConfigError(
            f"{setting} needs Transformer Engine, which train.transformer_engine=false turns off. "
            "Unset one of them."
        )
    if config.lora.rank:
        raise ConfigError(
            f"{setting} needs Transformer Engine's layers, and lora.rank={config.lora.rank} runs "
            "on Megatron's local ones. Unset one of them."
        )
    if (train.fp8 or train.fused_attention) and config.model.dtype == "float32":
        raise ConfigError(f"{setting} needs bfloat16. Unset it or model.dtype=float32.")


def _check_layout(parallel: ParallelConfig) -> None:
    if parallel.dp and (ranks := parallel.tp * parallel.cp * parallel.dp) % parallel.ep:
        raise ConfigError(
            f"parallel.ep={parallel.ep} does not divide the {ranks} ranks of a stage "
            "(parallel.tp x cp x dp). Change it, or set parallel.dp=null for the fewest that fit."
        )
    if parallel.vpp > 1 and parallel.pp == 1:
        raise ConfigError(
            f"parallel.vpp={parallel.vpp} interleaves pipeline stages, and parallel.pp=1 has only "
            "one. Raise parallel.pp, or unset parallel.vpp."
        )
    chunks = parallel.pp * parallel.vpp
    if parallel.stage_layers and len(parallel.stage_layers) != chunks:
        raise ConfigError(
            f"parallel.stage_layers={parallel.stage_layers} must have a number for each of the "
            f"{chunks} chunks of parallel.pp={parallel.pp} parallel.vpp={parallel.vpp}. "
            "Unset it to share the layers evenly."
        )


def _check_spare_engines(config: Config) -> None:
    engine, count = config.engine, config.eval.engines
    setting = f"eval.engines={count}" if count else "method.teacher.path without method.teacher.url"
    for name in changed(engine, "urls", "colocate"):
        raise ConfigError(
            f"{setting} needs engines that the run starts, on devices of their own. "
            f"Unset it or engine.{name}."
        )
    if engine.count and engine.count <= config.spare_engines:
        raise ConfigError(
            f"{setting} leaves none of engine.count={engine.count} for training. "
            "Raise engine.count."
        )


def _check_colocation(config: Config) -> None:
    if not config.is_online:
        setting = "data.replay" if config.data.replay else f"method={config.method.name}"
        raise ConfigError(f"{setting} starts no engine. Set engine.colocate=false.")
    if config.staleness.max_lag:
        raise ConfigError(
            "With engine.colocate=true nothing samples while the learner trains, so "
            f"staleness.max_lag={config.staleness.max_lag} gains nothing. Set staleness.max_lag=0."
        )
    if config.sync.transport == "delta":
        raise ConfigError(
            "With engine.colocate=true the engines drop their weights at every step, so "
            "sync.transport=delta has nothing to change. Unset it."
        )
    if config.sync.transport == "broadcast" or config.sync.pause == "in_place":
        raise ConfigError(
            "engine.colocate=true syncs through files, since NCCL refuses two ranks on one GPU. "
            "Leave sync.transport and sync.pause at their defaults."
        )


def check_engine_keys(engine: EngineConfig) -> None:
    flags = [arg.partition("=")[0] for arg in engine.args if arg.startswith("--")]
    for flag in flags:
        if flag in _RESERVED_FLAGS:
            raise ConfigError(f"engine.args may not hold {flag}. Use {_RESERVED_FLAGS[flag]}.")
        if flag in _REFUSED_FLAGS:
            raise ConfigError(
                f"engine.args may not hold {flag}. It {_REFUSED_FLAGS[flag]}, and a sync needs "
                "them as the learner has them. Remove it."
            )
    if engine.nice and engine.kind != "embedded":
        raise ConfigError("engine.nice is for the embedded engine. Remove it.")
    if engine.kind == "embedded":
        for name in changed(engine, "tp", "ep", "colocate", "nodes", "python", "urls"):
            raise ConfigError(f"engine.{name} is for SGLang. Add engine=sglang.")
        for flag in set(flags) - set(EMBEDDED_FLAGS):
            raise ConfigError(
                f"The embedded engine has no flag {flag}. It takes "
                f"{' and '.join(EMBEDDED_FLAGS)}. Add engine=sglang for SGLang's flags."
            )
        if not re.fullmatch(
            r"( --[a-z-]+[ =][1-9]\d{0,8})*", "".join(f" {a}" for a in engine.args)
        ):
            raise ConfigError("engine.args must give each flag a whole number above 0.")
    if engine.urls:
        for name in changed(engine, "count", "tp", "ep", "colocate", "nodes", "python", "args"):
            raise ConfigError(f"engine.{name} has no effect on the servers of engine.urls.")
    if engine.tp % (engine.nodes or 1):
        raise ConfigError(f"engine.nodes={engine.nodes} does not divide engine.tp={engine.tp}.")
    if engine.tp % engine.ep:
        raise ConfigError(
            f"engine.ep={engine.ep} does not divide engine.tp={engine.tp}, whose ranks share out "
            f"the experts. Lower it, or set engine.tp={engine.ep}."
        )
    for url in engine.urls:
        check_url(url, "engine.urls")
    if len({url.rstrip("/") for url in engine.urls}) < len(engine.urls):
        raise ConfigError("engine.urls names a server twice.")


def changed(section: Section, *names: str) -> list[str]:
    default = type(section)()
    return [name for name in names if getattr(section, name) != getattr(default, name)]


def check_url(url: str, where: str, key_variable: str = "SGLANG_ADMIN_API_KEY") -> None:
    if "@" in url:
        raise ConfigError(f"{where} may hold no password. Set {key_variable} instead.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{where} holds {url!r:.200}. Give a URL such as http://127.0.0.1:30000.")
