"""Chat templates and rows of data for the tests of SFT and DPO."""

import json

from tests.support.tiny import make_tokenizer

# transformers finds the assistant's tokens by the generation blocks, which we don't read.
TEMPLATE = (
    "{% if tools %}tools:{{ tools | tojson }}\n{% endif %}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
FORGETFUL = (
    "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.reasoning_content %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(n):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": n}}}
    messages = [said("user", f"Add {n}"), said("assistant", "", tool_calls=[call])]
    return [*messages, said("tool", str(n + 1)), said("assistant", "It is " + "x" * n)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def with_template(folder, template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer
