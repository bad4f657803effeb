"""Serves OpenAI's /v1/responses and its token count to agents, from the policy."""

import secrets
import time
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from offbeat.rollout.gateway.apis import options, wire
from offbeat.rollout.gateway.apis.wire import Answer, Effort, TextPart, Tokens, text_of, tool_choice
from offbeat.rollout.gateway.chat import Ask, Json, Message, Refusal, Reply, ToolCall, function_tool
from offbeat.rollout.gateway.session import Session

_Call = Literal["function_call", "custom_tool_call"]
_Output = Literal["function_call_output", "custom_tool_call_output"]


class _Item(Struct):
    type: Literal["message", "reasoning", _Call, _Output] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[TextPart] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    input: str = ""  # of a custom tool
    output: str | list[TextPart] = ""


class _Tool(Struct, omit_defaults=True):
    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None  # of a custom tool's input

    def as_function(self) -> Json:
        if self.type == "custom":
            return wire.custom_tool(self.name, self.description, self.format)
        return function_tool(self.name, self.description, self.parameters)


class _Choice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: str = ""
    tools: list[_Tool] = []


class _Reasoning(Struct):
    effort: Effort | None = None


class _Format(Struct):
    type: str = "text"
    schema: Json | None = None


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Request(Struct):
    input: str | list[_Item]
    model: str = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Choice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    chat_template_kwargs: Json | None = None
    max_output_tokens: Tokens | None = None
    stream: bool | None = None


async def respond(raw: bytes, session: Session, role: str) -> Answer:
    request = options.decode(raw, _Request)
    ask = _ask(request, session)
    reply = await session.call(role, ask)
    response = _response(request, reply)
    session.stored[response["id"]] = [*ask.messages[bool(request.instructions) :], reply.message]
    events = (event | {"sequence_number": n} for n, event in enumerate(_events(response)))
    return events if request.stream else response


async def count_tokens(raw: bytes, session: Session, role: str) -> Answer:
    tokens = await session.count_prompt(role, _ask(options.decode(raw, _Request), session))
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _ask(request: _Request, session: Session) -> Ask:
    if (previous := request.previous_response_id) and previous not in session.stored:
        raise Refusal("previous_response_id must name an earlier response of this episode.")
    if "message.output_text.logprobs" in (request.include or ()):
        raise Refusal("The gateway gives no logprobs. Take them out of `include`.")
    if (text := request.text or _Text()).verbosity:
        options.warn_unapplied("verbosity")
    items = [_Item(content=request.input)] if isinstance(request.input, str) else request.input
    instructions = [Message("system", request.instructions)] if request.instructions else []
    tools = [tool.as_function() for tool in request.tools or ()]
    choice, form = request.tool_choice or "auto", text.format or _Format()
    if isinstance(choice, _Choice) and choice.type == "allowed_tools":
        tools, choice = wire.allowed(tools, (tool.name for tool in choice.tools)), choice.mode
    return Ask(
        messages=[*instructions, *session.stored.get(previous or "", ()), *_messages(items)],
        tools=tools,
        **tool_choice(choice) if isinstance(choice, str) else tool_choice("", choice.name),
        schema=wire.schema_of(form.type, form.schema),
        max_tokens=request.max_output_tokens,
        one_call=request.parallel_tool_calls is False,
        template_kwargs=options.template_kwargs(request.chat_template_kwargs),
        effort=request.reasoning.effort if request.reasoning else None,
    )


def _messages(items: list[_Item]) -> list[Message]:
    """Joins items into messages. A reply's reasoning, text and calls come as separate items."""
    messages: list[Message] = []
    calls: dict[int, list[ToolCall]] = {}  # by the index of their message
    for item in items:
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if item.type.endswith("_output"):
            messages.append(Message("tool", text_of(item.output), tool_call_id=item.call_id))
        elif item.type == "reasoning":
            parts = [item.content] if isinstance(item.content, str) else item.content or []
            reasoning = "".join(getattr(part, "text", str(part)) for part in parts)
            messages.append(Message("assistant", "", reasoning=reasoning))
        elif item.type.endswith("_call"):
            if not last:
                messages.append(Message("assistant", ""))
            is_custom = item.type == "custom_tool_call"
            arguments = wire.custom_arguments(item.input) if is_custom else item.arguments
            call = ToolCall(item.call_id, item.name, arguments)
            calls.setdefault(len(messages) - 1, []).append(call)
        elif item.role == "assistant" and last and not last.content:
            messages[-1] = replace(last, content=text_of(item.content))
        else:
            messages.append(Message(item.role, text_of(item.content)))
    return [replace(m, tool_calls=tuple(calls.get(n, ()))) for n, m in enumerate(messages)]


def _response(request: _Request, reply: Reply) -> Json:
    message, status = reply.message, "incomplete" if reply.is_cut else "completed"

    def item(prefix: str, kind: str, **fields: object) -> Json:
        return {"id": f"{prefix}_{secrets.token_hex(12)}", "type": kind, "status": status, **fields}

    output = []
    if message.reasoning:
        thought = {"type": "reasoning_text", "text": message.reasoning}
        output.append(item("rs", "reasoning", summary=[], content=[thought]))
    if message.content or not message.tool_calls:
        text = {"type": "output_text", "text": message.content, "annotations": []}
        output.append(item("msg", "message", role="assistant", content=[text]))
    customs = {tool.name for tool in request.tools or () if tool.type == "custom"}
    for call in message.tool_calls:
        named = {"call_id": call.id, "name": call.name}
        if call.name in customs:
            output.append(item("ctc", "custom_tool_call", **named, input=wire.custom_input(call)))
        else:
            output.append(item("fc", "function_call", **named, arguments=call.arguments))
    return item(
        "resp",
        "response",
        object="response",
        created_at=int(time.time()),
        model=request.model,
        output=output,
        incomplete_details={"reason": "max_output_tokens"} if reply.is_cut else None,
        previous_response_id=request.previous_response_id,
        parallel_tool_calls=request.parallel_tool_calls is not False,
        tool_choice=request.tool_choice or "auto",
        tools=request.tools or [],
        usage={
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    )


def _events(response: Json) -> Iterator[Json]:
    def event(name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", **fields}

    begun: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield event("created", response=begun)
    yield event("in_progress", response=begun)
    for index, item in enumerate(response["output"]):
        at = {"item_id": item["id"], "output_index": index}
        key = next(key for key in ("arguments", "input", "content") if key in item)
        empty = item | {key: [] if key == "content" else ""}
        yield event("output_item.added", output_index=index, item=empty)
        if key != "content":
            yield event(f"{item['type']}_{key}.delta", **at, delta=item[key])
            yield event(f"{item['type']}_{key}.done", **at | {key: item[key]})
        else:
            (part,) = item["content"]
            at["content_index"] = 0
            yield event("content_part.added", **at, part=part | {"text": ""})
            yield event(f"{part['type']}.delta", **at, delta=part["text"], logprobs=[])
            yield event(f"{part['type']}.done", **at, text=part["text"], logprobs=[])
            yield event("content_part.done", **at, part=part)
        yield event("output_item.done", output_index=index, item=item)
    yield event(response["status"], response=response)
