"""Renders the gateway's calls as prompt text, and parses the model's replies into messages."""

import functools
import json
import secrets

from msgspec.structs import replace

from offbeat.rollout.data.messages import THINK_END, THINK_START
from offbeat.rollout.data.prompts import Prompter
from offbeat.rollout.data.reply_format import HERMES
from offbeat.rollout.gateway.chat import Ask, Json, Message, Refusal, ToolCall, warn_once


class ChatFormat:
    """The text format of one model's chats, which follows from its chat template."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter, self._template = prompter, prompter.chat
        self._placeholder = secrets.token_hex(8)
        self._effort_kwargs = functools.lru_cache(16)(self._kwargs_for_effort)

    def whole(self, ask: Ask, opens_reply: bool = True) -> str:
        """The chat from its start, up to where the model writes."""
        note = ""
        if ask.schema is not None:
            note = f"Answer with JSON that follows this schema: {json.dumps(ask.schema)}"
        return self._render(ask.messages, ask.tools, opens_reply, self.kwargs(ask), note)

    def after_reply(self, messages: list[Message], kwargs: Json | None = None) -> str | None:
        """What follows a reply's text: the end of its turn, the messages, and the next opening.

        A template may rewrite earlier turns, so a placeholder stands for them. None if it is lost.
        """
        if any(m.role == "tool" for m in messages) and not self._template.shows_lone_results:
            return None
        chat = [Message("user", "?"), Message("assistant", self._placeholder), *messages]
        try:
            text = self._render(chat, [], True, kwargs or {}, "")
        except Refusal:
            return None
        _, found, rest = text.partition(self._placeholder)
        return rest if found else None

    def kwargs(self, ask: Ask) -> Json:
        """The template's variables that the call sets, over those of the run."""
        return (self._effort_kwargs(ask.effort) if ask.effort else {}) | ask.template_kwargs

    def opening(self, ask: Ask, prompt: str) -> str:
        """The start of the reply that is written for the model: a prefill or a forced call."""
        calls = self._template.replies.calls
        if ask.tools and ask.tool_choice != "none" and not calls:
            raise Refusal(
                "The gateway can't read tool calls as this model's chat template writes them. Add "
                "a response_template to its tokenizer_config.json, or send no tools."
            )
        is_forced = ask.tool_choice == "required"
        text = ask.prefill + (calls or HERMES).opening(ask.tool_name) * is_forced
        return f"{THINK_END}\n\n{text}" if text and opens_reasoning(prompt) else text

    def read(self, text: str, ask: Ask, in_reasoning: bool) -> Message:
        replies, reasoning = self._template.replies, ""
        text = replies.with_think_tags(text)
        if in_reasoning or text.lstrip().startswith(THINK_START):
            reasoning, _, text = text.lstrip().removeprefix(THINK_START).partition(THINK_END)
            text = text.lstrip()
        message = Message("assistant", text, reasoning=reasoning.strip())
        if not (ask.tools and replies.calls) or ask.tool_choice == "none":
            return message
        content, found = replies.calls.split(text, ask.tools)
        try:
            calls = tuple(ToolCall.new(*call) for call in found)
        except (UnicodeError, RecursionError):
            return message
        return replace(message, content=content, tool_calls=calls)

    def _kwargs_for_effort(self, effort: str) -> Json:
        """The template's variables for a reasoning effort, unless the run has set them."""
        wanted: Json = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        wanted |= {"reasoning_effort": effort} if effort != "default" else {}
        taken = {
            name: value
            for name, value in wanted.items()
            if self._prompter.template_reads(name) and self._template.accepts({name: value})
        }
        if any(self._template.kwargs.get(name, value) != value for name, value in wanted.items()):
            warn_once("reasoning effort or thinking", "data.chat_template_kwargs decides")
            return {}
        if not taken or (effort not in ("none", "default") and "reasoning_effort" not in taken):
            warn_once("reasoning effort or thinking", f"the chat template has no level {effort!r}")
        return taken

    def _render(
        self, messages: list[Message], tools: list[Json], opens_reply: bool, kwargs: Json, note: str
    ) -> str:
        if not self._prompter.template:
            raise Refusal("The model has no chat template. Use completions, or an instruct model.")
        try:
            chat = [message.as_openai() for message in messages]
            return self._template.render(chat, tools, opens_reply, kwargs, note)
        except Exception as error:  # templates raise what they like
            raise Refusal(f"The model's chat template refuses these messages: {error}") from None


def opens_reasoning(prompt: str) -> bool:
    return prompt[-64:].rstrip().endswith(THINK_START)
