"""SFT and DPO: reading their data, and whole runs against transformers."""

import csv
import json

import pytest
import torch

from offbeat import DataError
from offbeat.configs.compose import compose
from offbeat.rollout.examples import load_examples
from offbeat.rollout.gateway.policy import Speaker
from offbeat.rollout.transcripts import as_group
from tests.support import plain
from tests.support.plain import SGD, assert_retrains
from tests.support.running import Run
from tests.support.tiny import VOCAB_SIZE, load_reference, make_model, make_tokenizer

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


def trained_texts(folder, template, data, *overrides):
    """For each episode's sequences, the text with what carries loss in braces."""
    tokenizer = with_template(folder / "tokenizer", template)
    data = write(folder / "data.jsonl", data) if isinstance(data, list) else data
    config = compose(["model.path=x", f"data.train={data}", "method=sft", *overrides])
    speaker, texts = Speaker.load(config, folder / "tokenizer", 200, VOCAB_SIZE), []
    for task in load_examples(config, speaker).train:
        for s in (s for e in as_group(task, 0, speaker).episodes for s in e.sequences()):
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


def test_sft(tmp_path, warm):
    model_dir = make_model(tmp_path / "model")
    tokenizer = with_template(model_dir, TEMPLATE)
    data = write(
        tmp_path / "chats.jsonl", [{"messages": chat(n), "tools": TOOLS} for n in range(8)]
    )
    settings = (*SGD, "method=sft", f"data.eval={data}", "parallel.dp=2")
    run = Run(tmp_path, model_dir, data, *settings, launcher=warm).finish()

    def loss(model, numbers):
        batch = tokenizer.apply_chat_template(
            [*map(chat, numbers)],
            tools=TOOLS,
            padding=True,
            return_tensors="pt",
            return_assistant_tokens_mask=True,
        )
        labels = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, -100)
        return model(**batch, labels=labels).loss

    losses = assert_retrains(run, model_dir, lambda m, es: loss(m, [int(e["task_id"]) for e in es]))
    assert [line["loss"] for line in run.metrics] == pytest.approx(losses, rel=1e-5)
    held_out = [loss(load_reference(f), range(8)).item() for f in (model_dir, run.dir / "model")]
    assert [-line["score"] for line in run.evals] == pytest.approx(held_out, rel=1e-5)
    assert not [*run.dir.glob("logs/engine*")]


def test_sft_on_the_good_episodes_of_a_run(tmp_path, model_dir, tasks_file, warm):
    first = Run(tmp_path / "first", model_dir, tasks_file, launcher=warm).finish()
    settings = (*SGD, "method=sft", "data.min_reward=0.3")
    run = Run(tmp_path, model_dir, first.dir, *settings, launcher=warm).finish()
    good = [e for step in (1, 2, 3) for e in first.episodes(step) if e["reward"] >= 0.3]
    assert 8 <= len(good) < 48 and f"{len(good)} examples to train on" in run.output
    known = [(s["tokens"], s["loss_mask"]) for episode in good for s in episode["sequences"]]
    assert all(
        (s["tokens"], s["loss_mask"]) in known for e in run.episodes(2) for s in e["sequences"]
    )
    none = Run(
        tmp_path / "none", model_dir, first.dir, "method=sft", "data.min_reward=2", launcher=warm
    )
    assert "has rewards up to" in none.finish(code=2).output


def test_dpo(tmp_path, model_dir, warm):
    rows = [{"prompt": f"Say {n}", "chosen": "yes" * n, "rejected": f"no {n}"} for n in range(1, 5)]
    data, reference = write(tmp_path / "pairs.jsonl", rows), load_reference(model_dir)
    settings = (
        *SGD,
        "method=dpo",
        "parallel.pp=2",
        "train.microbatch_tokens=8",
        f"data.eval={data}",
    )
    run = Run(tmp_path, model_dir, data, *settings, launcher=warm).finish()

    def loss(model, episodes):
        sequences = [episode["sequences"][0] for episode in episodes]
        gains = torch.stack(
            [(plain.scores(model, s) - plain.scores(reference, s)).sum() for s in sequences]
        )
        assert all(episode["text"].startswith("yes") for episode in episodes[::2])
        return -torch.nn.functional.logsigmoid(0.1 * (gains[::2] - gains[1::2])).mean()

    losses = assert_retrains(run, model_dir, loss)
    assert [line["loss"] for line in run.metrics] == pytest.approx(losses, rel=1e-4)
    assert run.evals[-1]["pairs/accuracy"] == 1
