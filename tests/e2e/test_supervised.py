"""Whole runs of SFT and DPO, against transformers."""

import pytest
import torch

from tests.support import plain
from tests.support.given_chats import TEMPLATE, TOOLS, chat, with_template, write
from tests.support.plain import SGD, assert_retrains
from tests.support.running import Run
from tests.support.tiny import load_reference, make_model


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
