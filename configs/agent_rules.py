"""The config rules for agents, environments, rewards and data sets, in training and evaluation."""

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.configs.sections.base import changed, check_url


def check_agent_rules(config: Config) -> None:
    harness, judge = config.harness, config.judge
    rewards = {config.reward, *config.data.rewards.values()}
    if config.agent and config.env:
        raise ConfigError("An environment is played by a built-in agent. Unset agent or env.")
    if not config.has_agent:
        for name in changed(config.rollout, "max_turns", "keep_reasoning", "score_errors"):
            raise ConfigError(f"rollout.{name} has no effect without an agent. Set agent or env.")
    if config.env and config.rollout.score_errors:
        raise ConfigError("An environment that raises gives no reward. Unset rollout.score_errors.")
    if bool(harness.command) != (config.agent == "command"):
        raise ConfigError("agent=command and harness.command go together. Set both, or neither.")
    if config.agent not in ("chat", "bash") and bool(harness.tools) != (config.agent == "react"):
        raise ConfigError("agent=react and harness.tools go together. Set both, or neither.")
    harness.check()
    if not config.env and (harness.env_args or "env" in rewards):
        raise ConfigError("reward=env and harness.env_args are for an environment. Set env.")
    if "judge" not in rewards:
        for name in changed(judge, *judge.__struct_fields__):
            raise ConfigError(f"judge.{name} has no effect without reward=judge.")
    elif not (judge.url and judge.model):
        raise ConfigError("reward=judge needs judge.url and judge.model.")
    else:
        check_url(judge.url, "judge.url", "OFFBEAT_JUDGE_API_KEY")
    config.data.check()
