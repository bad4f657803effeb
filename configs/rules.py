"""Rules between keys. Those that need the model or the machine are in launch/preflight.py."""

import re
from urllib.parse import urlsplit

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config, EngineConfig, EvalConfig, MethodConfig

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
    "--nnodes": "engine.nodes",
    "--node-rank": "engine.nodes",
    "--dist-init-addr": "engine.nodes",
    "--host": "engine.urls with a server of your own",
    "--port": "engine.urls with a server of your own",
    "--api-key": "engine.urls with a server of your own",
    "--admin-api-key": "engine.urls with a server of your own",
}
EMBEDDED_FLAGS = ("--max-total-tokens", "--max-running-requests")


def check_rules(config: Config) -> None:
    data, train = config.data, config.train
    if config.model.path is None:
        raise ConfigError(
            "model.path is not set. Give a hub name or a folder, or try recipe=quickstart."
        )
    if data.train is None and data.replay is None:
        raise ConfigError("data.train is not set. Give a file, a hub data set or builtin:largest.")
    if config.rollout.samples_per_prompt < 2:
        raise ConfigError(
            "rollout.samples_per_prompt=1 leaves a group's baseline nothing to compare. "
            "Use 2 or more."
        )
    if train.minibatches > train.prompts_per_step and not data.replay:
        raise ConfigError(
            f"train.minibatches={train.minibatches} exceeds train.prompts_per_step="
            f"{train.prompts_per_step}, and a minibatch holds whole groups. Lower it."
        )
    if config.eval != EvalConfig() and not (data.eval or data.eval_fraction):
        raise ConfigError(
            "Keys of eval are set, with no data. Set data.eval or data.eval_fraction."
        )
    if config.eval.samples_per_prompt > 1 and config.eval.temperature == 0:
        raise ConfigError(
            "eval.temperature=0 would make all of eval.samples_per_prompt the same. "
            "Raise it, or take one sample."
        )
    if config.sync.transport == "disk" and config.sync.pause == "in_place":
        raise ConfigError("sync.pause=in_place needs sync.transport=broadcast.")
    if config.checkpoint.every and not config.checkpoint.keep:
        raise ConfigError("checkpoint.keep=0 turns checkpoints off. Unset it or checkpoint.every.")
    if config.launcher.address and config.launcher.kind != "ray":
        raise ConfigError("launcher.address is a Ray cluster's. Add launcher=ray.")
    check_method(config.method, 0 if data.replay else config.staleness.max_lag)
    _check_engine(config.engine)


def check_method(method: MethodConfig, max_lag: int) -> None:
    anchor, weight = method.ratio.anchor, method.correction.weight
    if anchor == "behaviour" and weight != "none":
        raise ConfigError(
            "method.ratio.anchor=behaviour with a correction weight counts the ratio twice. "
            "Set method.correction.weight=none."
        )
    if anchor == "old" and weight == "none" and max_lag > 0:
        raise ConfigError(
            "method.correction.weight=none leaves stale samples uncorrected. "
            "Set method.ratio.anchor=behaviour, or staleness.max_lag=0."
        )


def _check_engine(engine: EngineConfig) -> None:
    flags = [arg.partition("=")[0] for arg in engine.args if arg.startswith("--")]
    for flag in flags:
        if flag in _RESERVED_FLAGS:
            raise ConfigError(f"engine.args may not hold {flag}. Use {_RESERVED_FLAGS[flag]}.")
    if engine.kind == "embedded":
        for name in _changed(engine, "tp", "nodes", "python", "urls"):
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
        for name in _changed(engine, "count", "tp", "nodes", "python", "args"):
            raise ConfigError(f"engine.{name} has no effect on the servers of engine.urls.")
    if engine.tp % (engine.nodes or 1):
        raise ConfigError(f"engine.nodes={engine.nodes} does not divide engine.tp={engine.tp}.")
    for url in engine.urls:
        check_url(url, "engine.urls")
    if len({url.rstrip("/") for url in engine.urls}) < len(engine.urls):
        raise ConfigError("engine.urls names a server twice.")


def _changed(engine: EngineConfig, *names: str) -> list[str]:
    default = EngineConfig()
    return [name for name in names if getattr(engine, name) != getattr(default, name)]


def check_url(url: str, where: str) -> None:
    if "@" in url:
        raise ConfigError(f"{where} may hold no password. Set SGLANG_ADMIN_API_KEY instead.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{where} holds {url!r:.200}. Give a URL such as http://127.0.0.1:30000.")
