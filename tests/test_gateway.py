"""The gateway under the real SDKs. A stand-in engine says what each test needs it to."""

import asyncio
import contextlib
import itertools
import json
import random
import threading
from collections import Counter

import anthropic
import numpy as np
import openai
import pytest
from msgspec.structs import replace

from offbeat.configs.schema import Config
from offbeat.rollout.engines.client import Completion, EngineUnreachable
from offbeat.rollout.gateway import tool_calls
from offbeat.rollout.gateway.chat import Ask, Message, function_tool
from offbeat.rollout.gateway.policy import Policy, Speaker
from offbeat.rollout.gateway.server import Gateway
from offbeat.rollout.gateway.session import Session
from offbeat.rollout.records import Episode
from tests.tiny import EOS, VOCAB_SIZE

HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"x": {"type": "number"}}}
CALL = '<think>hm</think>So.<tool_call>{"name":"f","arguments":{"x"  :1.0}}</tool_call>'


class StandInEngine:
    """It spells each reply letter by letter, as the tokenizer never would with `<think>`."""

    def __init__(self, speaker, replies):
        self.calls, self._prompter, self._replies = [], speaker.prompter, iter(replies)

    async def __call__(self, prompt, max_tokens, stop):
        if isinstance(text := next(self._replies), Exception):
            raise text
        cut = min((text.index(s) + len(s) for s in stop if s in text), default=None)
        whole = [self._prompter.encode([c])[0][0] for c in text[:cut]] + [EOS] * (cut is None)
        tokens = np.array(whole[:max_tokens], np.int32)
        self.calls.append((prompt, tokens.tolist()))
        versions = np.full(len(tokens), len(self.calls), np.int32)
        reason = "length" if len(whole) > max_tokens else "stop"
        return Completion(tokens, -versions.astype(np.float32), versions, reason, 0, 0, None)


def sequences(policy):
    return [*Episode(policy.tree.segments, "", "stop", 0).sequences()]


def assert_trains_each_sample_once(policy, engine):
    """In the very context that it was sampled in."""
    trained = Counter(
        (tuple(s.tokens[: at + 1].tolist()), int(s.arrays["versions"][at]))
        for s in sequences(policy)
        for at in np.flatnonzero(s.arrays["loss_mask"])
    )
    assert trained == Counter(
        ((*prompt, *sampled[: at + 1]), call)
        for call, (prompt, sampled) in enumerate(engine.calls, 1)
        for at in range(len(sampled))
    )


@pytest.fixture(scope="module")
def speaker(model_dir):
    return Speaker.load(Config(), model_dir, 2000, VOCAB_SIZE)


@pytest.fixture(scope="module")
def gateway():
    loop, gateway = asyncio.new_event_loop(), Gateway()
    loop.run_until_complete(gateway.listen())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield gateway
    asyncio.run_coroutine_threadsafe(gateway.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def episode(gateway, speaker):
    class Opened:
        def __init__(self, *replies, tokens=1000, turns=10):
            self.engine = StandInEngine(speaker, replies)
            self.policy = Policy(speaker, self.engine)
            self.session = Session(self.policy, tokens, turns)
            self.ending = stack.enter_context(contextlib.ExitStack())
            self.llm = self.ending.enter_context(gateway.admit(self.session))
            access = {"base_url": self.llm.base_url, "api_key": self.llm.api_key}
            self.openai = stack.enter_context(openai.OpenAI(**access))
            self.anthropic = stack.enter_context(anthropic.Anthropic(**access))

        def chat(self, messages=HELLO, **options):
            return self.openai.chat.completions.create(model="any", messages=messages, **options)

        def assert_paths(self, count):
            assert_trains_each_sample_once(self.policy, self.engine)
            assert len(sequences(self.policy)) == count

    with contextlib.ExitStack() as stack:
        yield Opened


@pytest.mark.parametrize("streams", [False, True])
def test_chat_completions(episode, streams):
    opened, tools = episode(CALL, "Done"), [function_tool("f", "", SCHEMA)]

    def ask(messages):
        if not streams:
            return opened.chat(messages, tools=tools).choices[0]
        with opened.openai.chat.completions.stream(model="m", messages=messages, tools=tools) as s:
            return s.get_final_completion().choices[0]

    first = ask(HELLO)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", "So.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"x": 1})
    respelt = {"id": "z", "type": "function", "function": {"name": "f", "arguments": '{ "x": 1 }'}}
    sent_back = {"role": "assistant", "content": "So.\n", "tool_calls": [respelt]}
    last = ask([*HELLO, sent_back, {"role": "tool", "tool_call_id": "z", "content": "2"}])
    assert (last.finish_reason, last.message.content) == ("stop", "Done")
    opened.assert_paths(1)
    spelt = opened.policy._prompter.spell(sequences(opened.policy)[0].tokens.tolist())
    after = "<|end|>u:<tool_response>\n2\n</tool_response><|end|>a:Done<|end|>"
    assert spelt.endswith(f"u:hi<|end|>a:{CALL}{after}")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_responses(episode, streams, stored):
    opened = episode(CALL, "Done")
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]

    def ask(**options):
        if not streams:
            return opened.openai.responses.create(model="m", tools=tools, **options)
        with opened.openai.responses.stream(model="m", tools=tools, **options) as stream:
            return stream.get_final_response()

    first = ask(input="hi")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    output = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}
    if stored:
        last = ask(input=[output], previous_response_id=first.id)
    else:
        last = ask(input=[*HELLO, *(item.model_dump() for item in first.output[1:]), output])
    assert (last.output_text, last.usage.output_tokens) == ("Done", 5)
    opened.assert_paths(1)


@pytest.mark.parametrize("streams", [False, True])
def test_anthropic_messages(episode, streams):
    opened = episode(CALL, "Done")
    tools = [{"name": "f", "input_schema": SCHEMA}]
    options = {"model": "m", "max_tokens": 200, "system": "Be brief.", "tools": tools}

    def ask(messages):
        if not streams:
            return opened.anthropic.messages.create(messages=messages, **options)
        with opened.anthropic.messages.stream(messages=messages, **options) as stream:
            return stream.get_final_message()

    first = ask(HELLO)
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"x": 1})
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "2"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = ask(HELLO + turns)
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "Done")
    opened.assert_paths(1)


def test_completions_go_on_from_a_stop_string(episode):
    opened = episode("<think>act\nSeen: made up", "end")
    first = opened.openai.completions.create(model="m", prompt="Q:", stop="\nSeen:").choices[0].text
    assert first == "<think>act"
    chunks = opened.openai.completions.create(model="m", prompt=f"Q:{first}\nSeen: 4", stream=True)
    assert "".join(choice.text for chunk in chunks for choice in chunk.choices) == "end"
    (_, sampled), (prompt, _) = opened.engine.calls
    assert prompt[2 : 2 + len(first)] == sampled[: len(first)]
    assert_trains_each_sample_once(opened.policy, opened.engine)


def test_roles_have_their_own_trajectories(episode):
    opened = episode("one", "two")
    opened.chat()
    opened.openai.base_url = opened.llm.role("judge").base_url
    opened.chat()
    assert [sequence.role for sequence in sequences(opened.policy)] == ["main", "judge"]
    said = {
        role: chat[-1]["content"] for role, chat in opened.session.episode().trajectories.items()
    }
    assert said == {"main": "one", "judge": "two"}


def test_a_key_opens_one_episode_while_it_runs(episode):
    first, second = episode("one"), episode("two")
    stored = first.openai.responses.create(model="m", input="hi")
    with pytest.raises(openai.BadRequestError):
        second.openai.responses.create(model="m", input="hi", previous_response_id=stored.id)
    assert (first.session.turns, second.session.turns) == (1, 0)
    first.ending.close()
    with pytest.raises(openai.AuthenticationError):
        first.chat()
    with pytest.raises(anthropic.AuthenticationError):
        first.anthropic.messages.create(model="m", max_tokens=5, messages=HELLO)


def test_one_budget_covers_the_episode(episode):
    opened = episode("abc", "defghi", tokens=7)
    assert opened.chat().usage.completion_tokens == 4
    cut = opened.chat(max_tokens=100).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("def", "length")
    with pytest.raises(openai.BadRequestError, match="its 7 tokens"):
        opened.chat()
    assert opened.session.episode().finish_reason == "length"
    opened = episode("a", turns=1)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2000"):
        opened.chat([{"role": "user", "content": "x" * 2000}])
    opened.chat()
    with pytest.raises(openai.BadRequestError, match="its 1 turns"):
        opened.chat()
    assert opened.session.episode().finish_reason == "turns"
    opened.assert_paths(1)


def test_the_agents_own_max_tokens_does_not_end_the_episode(episode):
    opened = episode("abcdef")
    assert opened.chat(max_tokens=2).choices[0].finish_reason == "length"
    assert opened.session.episode().finish_reason == "stop"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, 5),
        ({"$ref": "#/$defs/Count"}, 5),
        ({"type": ["string", "null"]}, "5"),
        ({"enum": ["5", "6"]}, "5"),
        ({}, "5"),
    ],
)
def test_xml_arguments_take_their_type_from_the_schema(schema, value):
    tools = [function_tool("f", "", {"properties": {"x": schema}})]
    reply = "<tool_call><function=f><parameter=x>5</parameter></function>"
    _, (call,) = tool_calls.format_of("<tool_call><function=").split(reply, tools)
    assert call.parsed() == {"x": value}


def test_an_engines_fault_is_kept_even_if_the_agent_goes_on(episode):
    opened = episode(EngineUnreachable("gone"), "late")
    for _ in range(2):
        with pytest.raises(openai.InternalServerError):
            opened.chat()
    assert opened.session.fault and not opened.policy.tree.segments


@pytest.mark.parametrize(
    "options",
    [
        {"messages": []},
        {"messages": "hi"},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"max_tokens": 0},
        {"tool_choice": "required"},
        {"stop": [""]},
    ],
)
def test_a_bad_request_fails_alone(episode, options):
    opened = episode("fine")
    with pytest.raises(openai.BadRequestError):
        opened.chat(**options)
    assert opened.chat().choices[0].message.content == "fine"


def test_a_body_that_is_not_in_its_encoding_is_a_bad_request(episode):
    with pytest.raises(openai.BadRequestError, match="content-encoding"):
        episode().chat(extra_headers={"Content-Encoding": "gzip"})


def test_a_call_may_be_followed_by_a_long_run_of_spaces():
    reply = '{"name": "f", "parameters": {}}' + " " * 1_000_000
    _, (call,) = tool_calls.format_of('"parameters": ').split(reply, [])
    assert call.name == "f"


def test_the_calls_of_a_response_join_the_message_before_them(episode):
    opened = episode("fine")
    a, b, c = ({"type": "function_call", "name": name} for name in "abc")
    said, output = {"role": "assistant", "content": "So."}, {"type": "function_call_output"}
    opened.openai.responses.create(model="m", input=[*HELLO, a, said, b, output, c])
    chat = opened.session.episode().transcript
    names = [[call["function"]["name"] for call in m.get("tool_calls", ())] for m in chat]
    assert (names, chat[1]["content"]) == ([[], ["a", "b"], [], ["c"], []], "So.")


@pytest.mark.parametrize("keeps_reasoning", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_retries_edits_and_roles_trains_each_token_once(speaker, seed, keeps_reasoning):
    rng = random.Random(seed)
    replies = (
        rng.choice(["", "<think>r</think>"]) + rng.choice(["a", "b!c", ""]) for _ in range(99)
    )
    engine = StandInEngine(speaker, replies)
    policy = Policy(replace_speaker(speaker, keeps_reasoning), engine)

    async def play():
        chats = [[Message("user", "start")]]
        for _ in range(25):
            chat = [*rng.choice(chats)]
            if rng.random() < 0.2:
                at = rng.randrange(len(chat))
                chat[at] = replace(chat[at], content="edited")
            ask = Ask(messages=chat, stop=["!"] * rng.randrange(2))
            reply = await policy.reply(rng.choice(["main", "main", "sub"]), ask, rng.randint(1, 25))
            chats.append([*chat, replace(reply.message, reasoning=""), Message("user", "more")])

    asyncio.run(play())
    assert_trains_each_sample_once(policy, engine)
    prompts = [speaker.prompter.spell(prompt) for prompt, _ in engine.calls]
    assert all(text.endswith("<|end|>a:") and "<|end|>" * 2 not in text for text in prompts)
    assert keeps_reasoning or not any("<think>r" in text for text in prompts)


@pytest.mark.parametrize("seed", range(5))
def test_each_turn_goes_on_from_the_ids_that_were_sampled(speaker, seed):
    rng = random.Random(seed)
    engine = StandInEngine(speaker, [f"<think>r</think>{rng.random()}" for _ in range(8)])
    policy = Policy(speaker, engine)

    async def play():
        chat = [Message("user", "start")]
        for _ in range(8):
            reply = await policy.reply("main", Ask(messages=chat), rng.randint(1, 50))
            chat = [*chat, reply.message, Message("user", "more")]

    asyncio.run(play())
    for (prompt, sampled), (following, _) in itertools.pairwise(engine.calls):
        assert following[: len(prompt) + len(sampled)] == prompt + sampled


def replace_speaker(speaker, keeps_reasoning):
    return Speaker(**vars(speaker) | {"keeps_reasoning": keeps_reasoning})


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace(
        "_", "\N{LOWER ONE EIGHTH BLOCK}"
    )


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'),
        (
            "<tool_call><function=",
            "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
        ("[TOOL_CALLS]", '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}}]'),
        ('"parameters": ', '{"name": "f", "parameters": {"x": 1}}'),
        (
            deepseek("<|tool_calls_begin|>```json"),
            deepseek(
                '<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f\n```json\n{"x": 1}'
            ),
        ),
    ],
)
def test_each_familys_tool_calls_are_read_and_broken_ones_stay_text(template, reply):
    form, tools = tool_calls.format_of(template), [function_tool("f", "", SCHEMA)]
    content, (call,) = form.split(reply, tools)
    assert (content, call.name, call.parsed()) == ("", "f", {"x": 1})
    for end in range(len(reply)):
        content, calls = form.split(reply[:end], tools)
        assert [c.parsed() for c in calls] == [{"x": 1}] or (content, calls) == (reply[:end], ())
