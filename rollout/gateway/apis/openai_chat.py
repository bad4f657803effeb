"""Serves OpenAI's /v1/chat/completions and /v1/completions to agents, from the policy."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from offbeat.configs.errors import DataError
from offbeat.rollout.data.messages import REASONING_KEYS, clean_chat, clean_tools
from offbeat.rollout.gateway.apis import options, wire
from offbeat.rollout.gateway.apis.wire import Answer, Effort, Tokens, schema_of, tool_choice
from offbeat.rollout.gateway.chat import Ask, Json, Message, Refusal, Reply
from offbeat.rollout.gateway.session import Session

MAX_CHOICES = 128
# Clients send a reply back with keys of their own, which no template should see.
_MESSAGE_KEYS = ("role", "content", "name", "tool_call_id", "function_call", *REASONING_KEYS)


class _Custom(Struct):
    name: str
    description: str | None = None
    format: Json | None = None
    input: str = ""


class _Named(Struct):
    name: str


class _Choice(Struct):
    """A request's `tool_choice`: one named tool, or a list of allowed ones."""

    function: _Named | None = None
    custom: _Named | None = None
    allowed_tools: "_Allowed | None" = None

    @property
    def name(self) -> str | None:
        return named.name if (named := self.function or self.custom) else None


class _Allowed(Struct):
    mode: str
    tools: list[_Choice]


def read_messages(given: list[Json]) -> list[Message]:
    """Reads a request's messages, and cleans them as a data set's are cleaned."""
    items = []
    for message in given:
        given_keys = (key for key in _MESSAGE_KEYS if message.get(key) is not None)
        item: Json = {"content": ""} | {key: message[key] for key in given_keys}
        if calls := msgspec.convert(message.get("tool_calls"), list[Json] | None):
            item["tool_calls"] = [*map(_as_function_call, calls)]
        items.append(item)
    try:
        return [*map(Message.of, clean_chat(items, "In the request"))]
    except DataError as error:
        raise Refusal(str(error)) from None


def _as_function_call(call: Json) -> Json:
    if not call.get("custom"):
        return call
    custom = msgspec.convert(call["custom"], _Custom)
    function = {"name": custom.name, "arguments": wire.custom_arguments(custom.input)}
    return {"id": call.get("id"), "function": function}


class _Schema(Struct):
    schema: Json | None = None


class _Format(Struct):
    type: str
    json_schema: _Schema | None = None


class _Request(Struct, kw_only=True):
    model: str = ""
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stop: str | list[str] | None = None
    max_tokens: Tokens | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class _Chat(_Request):
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | _Choice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    max_completion_tokens: Tokens | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None  # as SGLang and vLLM take them


class _Completion(_Request):
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=1)]


def _tool(given: Json) -> Json:
    if given.get("custom"):
        custom = msgspec.convert(given["custom"], _Custom)
        return wire.custom_tool(custom.name, custom.description, custom.format)
    if not (given.get("function") and (tools := clean_tools([given]))):
        raise Refusal("Each of the tools must be a function or a custom tool, with a name.")
    return tools[0]


def _tools_and_choice(request: _Chat) -> Json:
    """The request's tools and its choice among them, as keyword arguments of an Ask."""
    tools, choice = [*map(_tool, request.tools or ())], request.tool_choice or "auto"
    if isinstance(choice, str):
        return {"tools": tools} | tool_choice(choice)
    if some := choice.allowed_tools:
        return {"tools": wire.allowed(tools, (t.name for t in some.tools))} | tool_choice(some.mode)
    return {"tools": tools} | tool_choice("", choice.name)


async def chat(raw: bytes, session: Session, role: str) -> Answer:
    """Answers a chat request. `session` is the episode, and `role` the agent within it."""
    request = options.decode(raw, _Chat)
    form = request.response_format or _Format("text")
    ask = Ask(
        messages=read_messages(request.messages),
        **_tools_and_choice(request),
        schema=schema_of(form.type, form.json_schema.schema if form.json_schema else None),
        stop=request.stops,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        one_call=request.parallel_tool_calls is False,
        template_kwargs=options.template_kwargs(request.chat_template_kwargs),
        effort=request.reasoning_effort,
    )
    customs = {tool["custom"]["name"] for tool in request.tools or () if tool.get("custom")}
    replies = await _replies(request, session, role, ask)
    choices = []
    for index, reply in enumerate(replies):
        message = reply.message.as_openai()
        if reply.message.tool_calls:
            message["content"] = message["content"] or None
        for at, call in enumerate(reply.message.tool_calls):
            if call.name in customs:
                custom = {"name": call.name, "input": wire.custom_input(call)}
                message["tool_calls"][at] = {"id": call.id, "type": "custom", "custom": custom}
        choices.append(_choice(index, reply) | {"message": message})

    def chunks() -> Iterator[Json]:
        for choice in choices:
            delta = choice.pop("message")
            for index, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = index
            yield choice | {"delta": delta, "finish_reason": None}
            yield choice | {"delta": {}}

    return _answer(request, choices, replies, chunks())


async def completion(raw: bytes, session: Session, role: str) -> Answer:
    request = options.decode(raw, _Completion)
    prompt = Message("user", "".join(request.prompt))
    ask = Ask(messages=[prompt], is_raw=True, stop=request.stops, max_tokens=request.max_tokens)
    replies = await _replies(request, session, role, ask)
    choices = [_choice(n, r) | {"text": r.message.content} for n, r in enumerate(replies)]
    return _answer(request, choices, replies, iter(choices))


async def _replies(request: _Request, session: Session, role: str, ask: Ask) -> list[Reply]:
    """Samples the request's `n` choices, or as many as the episode's budget allows."""
    if (request.n or 1) == 1:
        return [await session.call(role, ask)]
    calls = (session.call(role, ask) for _ in range(request.n or 1))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not (replies and isinstance(outcome, Refusal)):
            raise outcome
    return replies


def _choice(index: int, reply: Reply) -> Json:
    reason = "length" if reply.is_cut else "tool_calls" if reply.message.tool_calls else "stop"
    return {"index": index, "finish_reason": reason, "logprobs": None}


def _answer(
    request: _Request, choices: list[Json], replies: list[Reply], chunks: Iterator[Json]
) -> Answer:
    is_chat = isinstance(request, _Chat)
    prefix, kind = ("chatcmpl", "chat.completion") if is_chat else ("cmpl", "text_completion")
    id = f"{prefix}-{secrets.token_hex(12)}"
    head = {"id": id, "object": kind, "created": int(time.time()), "model": request.model}
    prompt, sampled = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": sampled,
        "total_tokens": prompt + sampled,
        "prompt_tokens_details": {"cached_tokens": replies[0].cached_tokens},
    }
    if not request.stream:
        return head | {"choices": choices, "usage": usage}
    head["object"] = f"{kind}.chunk" if is_chat else kind
    events = [head | {"choices": [chunk]} for chunk in chunks]
    if (request.stream_options or {}).get("include_usage"):
        events.append(head | {"choices": [], "usage": usage})
    return events
