"""Cleans up chat messages and tool schemas, from the forms in which people store them.

The result is the form that transformers' chat templates and OpenAI's chat completions share. The
input may also be ShareGPT's, Anthropic's, or OpenAI's older one with `function_call`.
"""

import ast
import contextlib
import json
from typing import Any

from offbeat.configs.errors import DataError

Json = dict[str, Any]

THINK = THINK_START, THINK_END = "<think>", "</think>"
ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_ROLES = ("function_call", "tool_call")
_PART_TYPES = ("text", "input_text", "output_text", "image", "image_url", "input_image", "document")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}


def json_text(value: Any) -> str:
    """The value as JSON, unless it is text already."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def from_cell(text: str) -> Any:
    """Parses a table's cell as JSON, or as the Python that pandas writes. None if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            repr(value)  # Python reads a hexadecimal number that is too long for it to write
            return value
    return None


def clean_chat(items: list[Any], field: str, is_columnar: bool = False) -> list[Json]:
    """Cleans a chat. If it is from a columnar file, a null is an absent key and not a value."""
    chat: list[Json] = []
    for number, item in enumerate(_without_nulls(items) if is_columnar else items, 1):
        place = f"{field}, message {number}"
        given = with_role(item, place)
        if given["role"] not in _CALL_ROLES:
            chat += _messages(given, place)
            continue
        # ShareGPT gives calls a message of their own. They join the reply that is before them.
        if not chat or chat[-1]["role"] != "assistant":
            chat.append({**given, "role": "assistant", "content": ""})
        text, calls = _text_and_calls(given.get("content"), place)
        chat[-1]["content"] += text
        chat[-1]["tool_calls"] = [*chat[-1].get("tool_calls", ()), *calls]
    return chat


def clean_tools(given: Any, is_columnar: bool = False) -> list[Json] | None:
    """Cleans a list of tool schemas. None if the value is no such list."""
    listed = _parsed(_without_nulls(given) if is_columnar else given)
    if not isinstance(listed, list | dict):
        return None
    tools = []
    for tool in map(_parsed, listed if isinstance(listed, list) else [listed]):
        if not (function := _function(tool)):
            return None
        function = {"parameters" if k == "input_schema" else k: v for k, v in function.items()}
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _parsed(function["parameters"])
        if not isinstance(function.get("parameters", {}), dict):
            return None
        wrapper = tool if tool.get("function") else {}
        tools.append(({} if "type" in wrapper else {"type": "function"}) | wrapper)
        tools[-1]["function"] = function
    return tools


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _parsed(value: Any) -> Any:
    """Parses a nested value that a data set holds as JSON text, so that its keys may vary."""
    return from_cell(value) if isinstance(value, str) else value


def with_role(item: Any, place: str) -> Json:
    """The message with one of our roles, and without the keys that are null."""
    item = _parsed(item)
    message = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    if "role" not in message and "from" in message:
        content = message.get("value", message.get("content"))
        message |= {"role": message["from"], "content": content}
    role = str(message.get("role")).lower().replace("-", "_")
    if (role := _ROLE_ALIASES.get(role, role)) not in (*ROLES, *_CALL_ROLES):
        raise DataError(f"{place} needs a role ({', '.join(ROLES)}) and a content.")
    return message | {"role": role}


def _messages(given: Json, place: str) -> list[Json]:
    """One message, after any tool results that Anthropic's form holds inside it."""
    reasonings = [given.pop(key, None) for key in REASONING_KEYS]
    reasoning = next((text for text in reasonings if text and isinstance(text, str)), "")
    listed = given.pop("tool_calls", None) or given.pop("function_call", None) or []
    calls, results, content = _calls(listed, place), [], given.get("content")
    is_result = given["role"] == "tool"
    if isinstance(content, list) and all(_is_part(item, is_result) for item in content):
        parts, content = content, ""
        for part in parts:
            kind = part.get("type")
            if kind in ("thinking", "reasoning"):
                reasoning += _thought(part.get(kind) or part.get("text") or "")
            elif kind == "redacted_thinking":  # encrypted, so only its provider can read it
                continue
            elif kind == "refusal":
                content += str(part.get(kind) or "")
            elif kind == "tool_use":
                calls += _calls(part, place)
            elif kind == "tool_result":
                result = {"role": "tool", "tool_call_id": part.get("tool_use_id")}
                results += _messages(result | {"content": part.get("content") or ""}, place)
            elif isinstance(part.get("text"), str):
                content += part["text"]
            else:
                raise DataError(f"{place} must have text as its content, not {kind!r:.40}.")
    elif is_result and isinstance(content, dict | list | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str) and not (content is None and (calls or reasoning or is_result)):
        raise DataError(f"{place} must have text as its content.")
    message = given | {"content": content or ""}
    message |= {"reasoning_content": reasoning} if reasoning else {}
    message |= {"tool_calls": calls} if calls else {}
    return results if results and not content else [*results, message]


def _is_part(item: Any, is_result: bool) -> bool:
    """Whether the item is a content part, as opposed to one of the records that a tool returned."""
    if not isinstance(item, dict):
        return False
    return not is_result or item.get("type") in _PART_TYPES or item.keys() == {"text"}


def _thought(given: Any) -> str:
    """The text of a reasoning part, which Mistral's API holds as a list of text parts."""
    if isinstance(given, list):
        return "".join(map(_thought, given))
    return str(given.get("text") or "") if isinstance(given, dict) else str(given)


def _text_and_calls(content: Any, place: str) -> tuple[str, list[Json]]:
    """Splits a call message. LLaMA-Factory allows reasoning before the JSON, and tags around it."""
    if not isinstance(content, str):
        return "", _calls(content, place)
    text, *tagged = content.split("<tool_call>") if from_cell(content) is None else ["", content]
    if not tagged:
        thought, end, rest = content.rpartition(THINK_END)
        text, tagged = thought + end, [rest]
    calls = (_calls(call.strip().removesuffix("</tool_call>"), place) for call in tagged)
    return text.strip(), [call for some in calls for call in some]


def _calls(given: Any, place: str) -> list[Json]:
    calls, listed = [], [] if given == "null" else _parsed(given)
    for call in map(_parsed, listed if isinstance(listed, list) else [listed]):
        if not (function := _function(call)):
            raise DataError(f"{place} has a tool call that is no JSON object with a name.")
        keys = [key for key in ("arguments", "parameters", "args", "input") if key in function]
        named = {"name": function["name"], "arguments": function[keys[0]] if keys else {}}
        identified = {"id": str(call["id"])} if call.get("id") else {}
        calls.append(identified | {"type": "function", "function": named})
    return calls


def _function(item: Any) -> Json | None:
    """The function that a tool or a call describes. Some data sets leave out the wrapper."""
    if not isinstance(item, dict):
        return None
    bare = {key: value for key, value in item.items() if key != "type"}
    function = _parsed(item.get("function")) or bare
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    return {key: value for key, value in function.items() if value is not None}
