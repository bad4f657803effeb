"""The built-in agents. They call the gateway just as a user's would."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from offbeat.configs.embedding import Ranking
from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.rollout.agents.api import LLM, Task
from offbeat.rollout.agents.sandbox_client import Sandbox, post
from offbeat.rollout.catalog.catalog import Catalog
from offbeat.rollout.named_code import load_name

Json = dict[str, Any]

_BASH_PROMPT = """\
You work in a Linux shell with no network. To run a command, end your reply with one block:
```bash
COMMAND
```
You will see its output. Files last, but each command gets a new shell. When the task is done, \
give your answer with no such block."""
_BASH_BLOCK = re.compile(r"^```(?:bash|sh)[ \t]*\n(.*?)\n```", re.S | re.M)


class OutOfBudget(Exception):
    """The episode has no turn, token or context left."""


def complete(llm: LLM, messages: list[Json], **options: Any) -> Json:
    """The model's next message."""
    body = msgspec.json.encode({"model": llm.model, "messages": messages, **options})
    status, raw = post(f"{llm.base_url}/chat/completions", llm.api_key, body)
    reply = msgspec.json.decode(raw)
    if status != 200 or "error" in reply:  # a late one follows a status of 200
        raise (OutOfBudget if reply["error"]["code"] else RuntimeError)(reply["error"]["message"])
    return reply["choices"][0]["message"]


def last_text(llm: LLM) -> str:
    """The last reply as the model wrote it, with its reasoning."""
    return msgspec.json.decode(post(f"{llm.base_url}/last_text", llm.api_key, b"{}")[1])["text"]


def chat(task: Task, llm: LLM, config: Config, copies: str | None) -> str:
    """One call. It shows the row's tools, and a call of one stays in the text for the reward."""
    tools: Json = {"tools": task.tools, "tool_choice": "none"} if task.tools else {}
    messages = load_catalog(config, copies).disclose(task.messages, llm)
    return complete(llm, messages, **tools)["content"]


def react(task: Task, llm: LLM, config: Config, copies: str | None) -> str:
    """Call tools until the model answers without one."""
    catalog, messages = load_catalog(config, copies), task.messages
    while True:
        messages = catalog.disclose(messages, llm)
        messages.append(message := complete(llm, messages, tools=catalog.tools))
        if not message.get("tool_calls"):
            return message["content"]
        for call in message["tool_calls"]:
            output = catalog.call(call["function"]["name"], call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})


def bash(task: Task, llm: LLM, sandbox: Sandbox, config: Config, copies: str | None) -> str:
    """Run the model's commands until it answers without one."""
    system = [m["content"] for m in task.messages[:1] if m["role"] == "system"]
    messages = [{"role": "system", "content": "\n\n".join([*system, _BASH_PROMPT])}]
    messages += task.messages[len(system) :]
    while True:
        messages = load_catalog(config, copies).disclose(messages, llm)
        if not (block := _BASH_BLOCK.search((message := complete(llm, messages))["content"])):
            return message["content"]
        result = sandbox.run(block[1])
        ending = "It timed out." if result.timed_out else f"Exit code {result.exit_code}."
        output = f"{result.stdout}{result.stderr}\n{ending}".lstrip()
        messages += [message, {"role": "user", "content": output}]


def command(task: Task, llm: LLM, sandbox: Sandbox, config: Config) -> str:
    """Any program that reads its base URL from the environment. Gives what it prints."""
    inside = sandbox.llm(llm)
    env = {"OFFBEAT_PROMPT": task.prompt, "OFFBEAT_MODEL": inside.model}
    env |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), inside.base_url)
    env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), inside.api_key)
    env["ANTHROPIC_BASE_URL"] = inside.base_url.removesuffix("/v1")
    result = sandbox.run(config.harness.command or "", config.rollout.timeout_s, env)
    if result.exit_code:
        output = (result.stderr or result.stdout)[-2000:]
        raise RuntimeError(f"harness.command exited with code {result.exit_code}: {output}")
    return result.stdout


def load_catalog(config: Config, copies: str | None) -> Catalog:
    """One for all episodes of a process."""
    harness = config.harness
    catalog = _catalog(harness.tools, harness.catalog, harness.embedding, copies)
    if harness.tools and catalog.tools and config.agent != "react":
        raise ConfigError(f"agent={config.agent} takes skills and facts, but calls no tools.")
    return catalog


@functools.cache
def _catalog(name: str | None, ranking: Ranking, embedding: str, copies: str | None) -> Catalog:
    given = load_name("harness.tools", name, Config(), copies) if name else []
    if not isinstance(given, Catalog):
        entries = given if isinstance(given, Iterable) else [given]
        return Catalog(entries, ranking, embedding=embedding)
    if ranking != "none":
        raise ConfigError(f"{name} is a Catalog, with its own ranking. Unset harness.catalog.")
    return given
