"""Agents and environments for the tests, on the stock SDKs."""

import asyncio
import json
import os
import sys
import urllib.request
from pathlib import Path

import offbeat

SCHEMA = {"type": "object", "properties": {"x": {"type": "string"}}}
# For tiny.make_scripted_model. No client would space the JSON like this.
TOOL_SCRIPT = [
    ["<think>"],
    ["hmm", "aha"],
    ["</think>"],
    ['<tool_call>{"name":"f","arguments":{"x"\t:\t"'],
    "bcDE",
    ['"}}</tool_call>'],
]


async def new_weights(task):
    """Tasks of later steps wait, between two turns, until the engine has had an update."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while task["answer"] >= 3:
        with opener.open(os.environ["TEST_VERSION_URL"]) as reply:
            if int(reply.read()) >= 1:
                return
        await asyncio.sleep(0.1)


async def with_openai(task, llm):
    """It asks twice and keeps the second reply, without its reasoning and with other spacing."""
    from openai import AsyncOpenAI

    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:

        async def call():
            create = client.chat.completions.create
            reply = await create(model=llm.model, messages=messages, tools=tools)
            assert reply.choices[0].message.reasoning_content in ("hmm", "aha")
            return reply.choices[0].message.tool_calls[0].model_dump()

        messages = [*task.messages]
        await call()
        first = await call()
        arguments = json.loads(first["function"]["arguments"])
        first["function"]["arguments"] = json.dumps(arguments, indent=3)
        messages.append({"role": "assistant", "tool_calls": [first]})
        messages.append({"role": "tool", "tool_call_id": first["id"], "content": "done"})
        await new_weights(task)
        return arguments["x"] + json.loads((await call())["function"]["arguments"])["x"]


async def with_anthropic(task, llm):
    from anthropic import AsyncAnthropic

    messages, said = [*task.messages], ""
    options = {
        "model": llm.model,
        "max_tokens": 20,
        "tools": [{"name": "f", "input_schema": SCHEMA}],
    }
    async with AsyncAnthropic(base_url=llm.base_url, api_key=llm.api_key) as client:
        for _ in range(3):
            async with client.messages.stream(messages=messages, **options) as stream:
                use = (await stream.get_final_message()).content[-1]
            result = {"type": "tool_result", "tool_use_id": use.id, "content": "done"}
            messages += [{"role": "assistant", "content": [use]}]
            messages += [{"role": "user", "content": [result]}]
            said += use.input["x"]
            await new_weights(task)
    return said


async def with_framework(task, llm):
    """The OpenAI Agents SDK, over the responses API. The limit on turns ends it."""
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)

    @agents.function_tool
    async def f(x: str) -> str:
        await new_weights(task)
        return x

    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        model = agents.OpenAIResponsesModel(llm.model, client)
        await agents.Runner.run(agents.Agent("caller", model=model, tools=[f]), task.prompt)


@offbeat.agent
async def any_sdk(task, llm):
    return await (with_openai, with_anthropic, with_framework)[task["answer"] % 3](task, llm)


@offbeat.agent
async def two_turns(task, llm):
    from openai import AsyncOpenAI

    messages = [*task.messages]
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        for _ in range(2):
            reply = await client.chat.completions.create(
                model=llm.model, messages=messages, max_tokens=5, stop=["~"]
            )
            said = reply.choices[0].message.content or ""
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": "On"}]
    return said


@offbeat.evaluator
def lower_case_arguments(task, episode):
    calls = [call for message in episode.transcript for call in message.get("tool_calls", [])]
    return sum(json.loads(call["function"]["arguments"])["x"].islower() for call in calls)


@offbeat.evaluator
def lower_case_results(task, episode):
    return sum(m["content"][0].islower() for m in episode.transcript if m["role"] == "tool")


class Countdown:
    """Eight turns, with a point for each reply in lower case."""

    def reset(self, task):
        self.left = 8

    def step(self, text):
        self.left -= 1
        return f"{self.left} left", float(text.islower()), not self.left


def shout(text: str, times: int = 1) -> str:
    """Say it louder.

    Args:
        text: What to say.
    """
    return text.upper() * times


TOOLS = [shout]
CATALOG = [
    shout,
    offbeat.MCPServer("test", [sys.executable, Path(__file__).with_name("mcp_server.py")]),
    offbeat.Fact("Echoes repeat.", about="bb cc DD EE"),
]
