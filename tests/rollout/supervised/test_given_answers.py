"""Reading the data of SFT and DPO: which tokens of each kind of row carry loss."""

import csv

import pytest

from offbeat import DataError
from offbeat.configs.compose import compose
from offbeat.rollout.gateway.policy import ChatCodec
from offbeat.rollout.supervised.examples import load_examples
from offbeat.rollout.supervised.transcripts import as_group
from tests.support.given_chats import FORGETFUL, TEMPLATE, chat, said, with_template, write
from tests.support.tiny import VOCAB_SIZE


def trained_texts(folder, template, data, *overrides):
    """For each episode's sequences, the text with what carries loss in braces."""
    tokenizer = with_template(folder / "tokenizer", template)
    data = write(folder / "data.jsonl", data) if isinstance(data, list) else data
    config = compose(["model.path=x", f"data.train={data}", "method=sft", *overrides])
    codec, texts = (
        ChatCodec.load(config.data, config.rollout, folder / "tokenizer", 200, VOCAB_SIZE),
        [],
    )
    for task in load_examples(config.data, config.method.surrogate.kind == "dpo", codec).train:
        for s in (s for e in as_group(task, 0, codec).episodes for s in e.sequences()):
            pairs = zip(s.tokens.tolist(), s.arrays["loss_mask"], strict=True)
            parts = (
                f"{{{tokenizer.decode(id)}}}" if on else tokenizer.decode(id) for id, on in pairs
            )
            texts.append("".join(parts).replace("}{", "").replace("<|end|>", "$"))
    return texts


def test_each_shape_of_data_marks_the_assistants_turns(tmp_path):
    question, answer = said("user", "Q"), said("assistant", "A")
    rows = [
        {"prompt": "Q", "completion": "A"},
        {"Question": "Q", "answer": 4.0},
        {"prompt": "ignored", "messages": [question, answer, question, answer, question]},
        {"prompt": [question, answer, question], "completion": [answer]},
        {"system": "S", "problem": "Q", "solution": "so 4", "answer": 4},
        {"messages": [question, answer | {"weight": 0}, question, answer]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    ]
    assert trained_texts(tmp_path, TEMPLATE, rows) == [
        "u:Q$ a:{A$}",
        "u:Q$ a:{4$}",
        "u:Q$ a:{A$} u:Q$ a:{A$}",
        "u:Q$ a:A$ u:Q$ a:{A$}",
        "s:S$ u:Q$ a:{so 4$}",
        "u:Q$ a:A$ u:Q$ a:{A$}",
        "u:Q$ a:{A$}",
    ]
    assert trained_texts(tmp_path, TEMPLATE, rows[:1], "data.system_prompt=S") == [
        "s:S$ u:Q$ a:{A$}"
    ]
    assert trained_texts(tmp_path / "base", None, rows[:1]) == ["Q{A$}"]
    with (table := tmp_path / "data.csv").open("w", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Id", "Messages"], [], [1, [question, answer]]])
    assert trained_texts(tmp_path, TEMPLATE, table) == ["u:Q$ a:{A$}"]
    table.write_text("system;prompt;completion\nS;Q;A")
    assert trained_texts(tmp_path, TEMPLATE, table) == ["s:S$ u:Q$ a:{A$}"]


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each(tmp_path):
    turn = [said("user", "Q"), said("assistant", "A", reasoning_content="hm")]
    assert trained_texts(tmp_path, FORGETFUL, [{"messages": turn * 2}]) == [
        "u:Q$a:{<think>hm</think>A$}",
        "u:Q$a:A$u:Q$a:{<think>hm</think>A$}",
    ]


def test_what_a_template_drops_is_put_back_or_refused(tmp_path):
    template = (
        "{# <tool_call> #}{% for m in messages %}{{ m.role[0] }}:"
        "{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}a:<think>{% endif %}"
    )
    replies = ["<think>hm</think>A", [said("assistant", "A", reasoning_content="hm")]]
    texts = trained_texts(tmp_path, template, [{"prompt": "Q", "completion": r} for r in replies])
    assert texts == ["u:Q$a:<think>{hm\n</think>\n\nA$}"] * 2
    with pytest.raises(DataError, match="leaves out a turn's text or its tool calls"):
        trained_texts(tmp_path, template.replace("[-1]", "[-1][:1]"), [{"messages": chat(1)}])


def test_a_template_without_tools_gets_them_as_the_gateway_writes_them(tmp_path):
    (text,) = trained_texts(tmp_path, FORGETFUL, [{"messages": chat(1)}])
    assert (
        'a:{<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>$}u:<tool_resp' in text
    )


def test_pairs_have_their_prompt_apart_or_within(tmp_path):
    start = [said("user", "Q"), said("assistant", "A"), said("user", "R")]
    rows = [
        {"prompt": "Q", "chosen": "Y", "rejected": [said("assistant", "N")]},
        {"chosen": [*start, said("assistant", "Y")], "rejected": [*start, said("assistant", "N")]},
    ]
    texts = trained_texts(tmp_path, TEMPLATE, rows, "method=dpo")
    assert texts == [f"u:Q$ a:{rest}{{{end}$}}" for rest in ("", "A$ u:R$ a:") for end in "YN"]


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("sft", {"prompt": "Q"}, "has no answer to learn"),
        ("sft", {"prompt": "Q", "completion": " "}, "completion must be text"),
        ("sft", {"prompt": "Q", "completion": "x" * 300}, "exceed the context of 200"),
        ("sft", {"messages": [said("assistant", "A")]}, "no message comes before"),
        ("sft", {"prompt": "Q", "completion": [said("user", "A")]}, "no turn of the assistant's"),
        ("sft", {"prompt": "Q", "completion": [said("robot", "A")]}, "needs a role"),
        ("sft", {"messages": chat(1), "tools": "add"}, "tools must be a list"),
        ("sft", {"prompt": chat(1), "completion": "A"}, "ends with the assistant's turn"),
        ("dpo", {"prompt": "Q", "chosen": "A"}, "no column named rejected"),
        ("dpo", {"chosen": chat(1), "rejected": chat(2)}, "don't start alike"),
    ],
)
def test_a_bad_row_is_named(tmp_path, method, row, message):
    with pytest.raises(DataError, match=f"data.jsonl, row 1.*{message}"):
        trained_texts(tmp_path, TEMPLATE, [row], f"method={method}")
