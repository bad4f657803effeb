"""Read the YAML file that `--config` names."""

import re
from pathlib import Path
from typing import Any

import yaml

from offbeat.configs import keys
from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config

MAX_FILE_BYTES = 1 << 20
MAX_FILE_VALUES = 10_000
PROMPT_KEYS = ("system_prompt", "prompt_template")  # "${" in these is text, not a reference


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, of which PyYAML keeps the last, and reads 1e-6 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def literal(text: str) -> str:
    """Escape what OmegaConf would take for a reference."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)


def read_user_file(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than the limit of 1 MiB for a config file.")
        tree = yaml.load(raw, _Loader) or {}
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise ConfigError(f"{path} must hold a mapping of config keys, such as `train: {{lr: 0}}`.")
    _check_size(tree, path)
    nested: dict[str, Any] = {}
    for key, value in tree.items():  # `train.lr: 0` means the same as on the command line
        *sections, name = str(key).split(".")
        _merge(nested, sections, name, value, path)
    data = nested.get("data")
    for name in PROMPT_KEYS:
        if isinstance(data, dict) and isinstance(data.get(name), str):
            data[name] = literal(data[name])
    for name, value in nested.items():
        allowed = dict | str if name in keys.GROUPS else dict
        if name not in keys.GROUPS and name not in Config.__struct_fields__:
            raise ConfigError(f"{path}: {keys.unknown_key(name)}")
        if keys.is_section(name) and not isinstance(value, allowed):
            raise ConfigError(f"{path}: {name} is a section. Set keys in it.")
    return nested


def _merge(tree: dict[str, Any], sections: list[str], name: str, value: Any, path: Path) -> None:
    for section in sections:
        if section == "engine" and isinstance(tree.get(section), str):
            tree[section] = {"kind": tree[section]}
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise ConfigError(f"{path}: {section} is given both a value and keys.")
    if isinstance(value, dict) and name in tree:
        for inner, item in value.items():
            _merge(tree, [name], inner, item, path)
    else:
        tree[name] = value


def _check_size(tree: Any, path: Path) -> None:
    """YAML aliases let a small file stand for a huge tree, or an endless one."""
    pending = [tree]
    for _ in range(MAX_FILE_VALUES):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise ConfigError(f"{path} holds more than the limit of {MAX_FILE_VALUES} values.")
