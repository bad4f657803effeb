"""Turn command-line overrides and a user's YAML file into a checked Config, through Hydra."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from hydra import compose as hydra_compose
from hydra import initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from msgspec import inspect as kinds
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from offbeat.configs import keys
from offbeat.configs.errors import ConfigError
from offbeat.configs.rules import check_rules
from offbeat.configs.schema import Config
from offbeat.configs.user_file import PROMPT_KEYS, literal, read_user_file


def compose(overrides: Sequence[str], config_file: Path | None = None) -> Config:
    """Later sources win: defaults, groups, the recipe, the file, the overrides."""
    user = read_user_file(config_file) if config_file else {}
    choices = {group: user.pop(group) for group in keys.GROUPS if isinstance(user.get(group), str)}
    values = []
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if not equals:
            hint = "Pass a file with --config FILE." if key.endswith((".yaml", ".yml")) else ""
            raise ConfigError(f"{override!r} is not of the form key=value. {hint}".strip())
        if key in keys.GROUPS:
            choices[key] = value
            user.get(key, {}).pop("kind", None)  # a saved config names its choice there
        else:
            values.append(_for_hydra(key, value))
    for group, choice in choices.items():
        _check_choice(group, choice)

    store = ConfigStore.instance()
    defaults = msgspec.json.decode(msgspec.json.encode(Config()))
    store.store(name="schema", node=defaults)
    try:
        store.store(name="user_file", node=user)
        with initialize_config_module("offbeat.configs", version_base="1.3"):
            chosen = [f"{group}={choice}" for group, choice in choices.items()]
            tree: Any = OmegaConf.to_container(
                hydra_compose("train", chosen + values), resolve=True, throw_on_missing=True
            )
    except (HydraException, OmegaConfBaseException) as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        where = getattr(error, "override", None) or getattr(error, "full_key", None)
        raise ConfigError(f"Can't read {where or 'the config'}: {reason}") from None
    config = msgspec.convert(keys.check_tree(tree), Config)
    check_rules(config)
    return config


def to_yaml(config: Config) -> str:
    """The config as a file that `--config` reads back."""
    return OmegaConf.to_yaml(msgspec.json.decode(msgspec.json.encode(config)))


def _check_choice(group: str, choice: str) -> None:
    names = sorted(path.stem for path in (Path(__file__).parent / group).glob("*.yaml"))
    if choice not in names:
        raise ConfigError(f"{group}={choice} does not exist. Use one of {', '.join(names)}.")


def _for_hydra(key: str, value: str) -> str:
    """Hydra's grammar rejects or mangles ordinary paths and prose, so text is quoted for it."""
    parent = keys.open_parent(key)
    if not (key in keys.KEY_TYPES or parent or keys.is_section(key)):
        raise keys.unknown_key(key)
    schema_key = parent if parent == "data.eval" else key
    takes_list = keys.accepts(schema_key, kinds.ListType)
    if value == "null" or not (takes_list or keys.accepts(schema_key, kinds.StrType)):
        return f"++{key}={value}"
    if takes_list and value.startswith("[") and value.endswith("]"):
        return f"++{key}=[{','.join(map(_quote, _split(value[1:-1])))}]"
    if key == "data.eval" and value.startswith("{") and value.endswith("}"):
        pairs = [item.partition(":") for item in _split(value[1:-1])]
        return f"++{key}={{{','.join(f'{name}:{_quote(v.strip())}' for name, _, v in pairs)}}}"
    if key.removeprefix("data.") in PROMPT_KEYS:
        value = literal(value)
    return f"++{key}={_quote(value)}"


def _split(items: str) -> list[str]:
    """Split at the commas that are outside quotes."""
    return [item.strip() for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", items)]


def _quote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]:
        text = text[1:-1]  # the user quoted it for Hydra already
    return QuotedString(text, Quote.single).with_quotes()
