"""Rules between the keys of agents, rewards and data sets. They hold for evaluation too."""

from offbeat.configs.errors import ConfigError
from offbeat.configs.rules import changed, check_url
from offbeat.configs.schema import Config
from offbeat.configs.sections.data import DataConfig


def check_agent_rules(config: Config) -> None:
    harness, judge, rewards = config.harness, config.judge, {*config.data.rewards.values()}
    rewards.add(config.reward)
    if config.agent and config.env:
        raise ConfigError("An environment is played by a built-in agent. Unset agent or env.")
    if not config.has_agent:
        for name in changed(config.rollout, "max_turns", "keep_reasoning", "score_errors"):
            raise ConfigError(f"rollout.{name} has no effect without an agent. Set agent or env.")
    if config.env and config.rollout.score_errors:
        raise ConfigError("An environment that raises gives no reward. Unset rollout.score_errors.")
    if bool(harness.command) != (config.agent == "command"):
        raise ConfigError("agent=command and harness.command go together. Set both, or neither.")
    _check_catalog(config)
    if not config.env and (harness.env_args or "env" in rewards):
        raise ConfigError("reward=env and harness.env_args are for an environment. Set env.")
    if "judge" not in rewards:
        for name in changed(judge, "url", "model", "rubric"):
            raise ConfigError(f"judge.{name} has no effect without reward=judge.")
    elif not (judge.url and judge.model):
        raise ConfigError("reward=judge needs judge.url and judge.model.")
    else:
        check_url(judge.url, "judge.url", "OFFBEAT_JUDGE_API_KEY")
    _check_weights(config.data)


def _check_catalog(config: Config) -> None:
    harness = config.harness
    if config.agent not in ("chat", "bash") and bool(harness.tools) != (config.agent == "react"):
        raise ConfigError("agent=react and harness.tools go together. Set both, or neither.")
    if harness.catalog != "none" and not harness.tools:
        raise ConfigError(
            "harness.catalog ranks harness.tools, which is unset. An agent of your own uses "
            "offbeat.Catalog."
        )
    if changed(harness, "embedding") and not harness.embeds:
        raise ConfigError("harness.embedding needs harness.catalog=semantic or hybrid.")


def _check_weights(data: DataConfig) -> None:
    names = [*data.train] if isinstance(data.train, dict) else []
    if data.weights and set(data.weights) != set(names):
        raise ConfigError(
            f"data.weights names {', '.join(data.weights)}, and data.train "
            f"{', '.join(names) or 'no set'}. Give a weight for each set, as in "
            "data.train={a:a.csv,b:b.csv} data.weights={a:3,b:1}."
        )
