"""Whole runs with agents and environments."""

import itertools
import json
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import offbeat
from tests.support import sample_agents
from tests.support.http_stand_ins import Tap, serving
from tests.support.running import ROOT, Folder, Run
from tests.support.servers import KEY, Server
from tests.support.tiny import change, load_reference, make_scripted_model, reference_logprobs

AGENTS = ROOT / "tests/support/sample_agents.py"


def turns(episode):
    """Each call that carries loss: its sequence, and where its sampled tokens start and end."""
    for sequence in episode["sequences"]:
        start = 0
        for trains, run in itertools.groupby(sequence["loss_mask"]):
            end = start + len([*run])
            if trains:
                yield sequence, start, end
            start = end


@pytest.mark.parametrize("kind", ["embedded", pytest.param("sglang", marks=pytest.mark.sglang)])
def test_stock_sdks_train_on_the_ids_that_the_engine_sampled(
    kind, tmp_path, tasks_file, request, warm
):
    model = make_scripted_model(tmp_path / "model", sample_agents.TOOL_SCRIPT)
    python = request.getfixturevalue("sglang_python") if kind == "sglang" else None
    with Server(model, tmp_path / "engine.log", python) as engine:
        tap = Tap(engine.url)
        with serving(tap) as url:
            run = Run(
                tmp_path,
                model,
                tasks_file,
                f"agent={AGENTS}:any_sdk",
                f"reward={AGENTS}:lower_case_arguments",
                *("engine=sglang", f"engine.urls=[{url}]", "data.shuffle=false", "train.lr=1e-4"),
                *("train.steps=2", "train.prompts_per_step=3"),
                *("rollout.max_turns=3", "rollout.max_new_tokens=100"),
                launcher=warm,
                env={"SGLANG_API_KEY": KEY, "TEST_VERSION_URL": f"{url}/version"},
            ).finish()
    run.assert_whole(steps=2, max_lag=1, prompts=3)
    trained = set()
    for step, episode in ((s, e) for s in (1, 2) for e in run.episodes(s)):
        calls, sdk = [*turns(episode)], int(episode["task_id"][1:]) % 3
        assert len(calls) == episode["turns"] == 3
        assert len(episode["sequences"]) == (2 if sdk == 0 else 1)  # only the retry branches
        assert episode["finish_reason"] == ("turns" if sdk == 2 else "stop")
        for sequence, start, end in calls:
            logprobs = (round(value, 3) for value in sequence["logprobs"][start:end])
            sampled = tuple(zip(sequence["tokens"][start:end], logprobs, strict=True))
            trained.add((tuple(sequence["tokens"][:start]), sampled))
        assert calls[-1][0]["versions"][-1] == step - 1
    assert trained == tap.samples
    spans = [{v for s in e["sequences"] for v in s["versions"]} for e in run.episodes(2)]
    assert {-1, 0, 1} in spans
    assert all(line["mismatch/kl"] < 1e-3 and line["grad_norm"] > 0 for line in run.metrics)


def test_eight_turns_cost_one_pass_and_give_the_gradient_of_single_turns(tmp_path, warm_children):
    model, rate = make_scripted_model(tmp_path / "model", ["bcDE"]), 0.5
    sets = {name: [{"prompt": f"{name} {n}"} for n in range(9)] for name in ("often", "seldom")}
    result = offbeat.train(
        f"run.dir={tmp_path / 'run'}",
        env=sample_agents.Countdown,
        model=model,
        data={"train": sets, "weights": {"often": 3, "seldom": 1}},
        train={
            "steps": 1,
            "prompts_per_step": 4,
            "optimizer": "sgd",
            "lr": np.float64(rate),
            "max_grad_norm": 0,
        },
        rollout={"samples_per_prompt": 4},
    )
    episodes, metrics = Folder(tmp_path / "run").episodes(1), result["metrics"]
    assert sorted(e["set"] for e in episodes) == ["often"] * 12 + ["seldom"] * 4
    seldom = statistics.fmean(e["reward"] for e in episodes if e["set"] == "seldom")
    assert metrics["sets/seldom/reward"] == pytest.approx(seldom)
    assert metrics["turns/mean"] == 8
    final_transcripts = sum(len(e["sequences"][-1]["tokens"]) for e in episodes)
    assert 0 < metrics["tokens/computed"] <= final_transcripts

    reference, loss, tokens = load_reference(model), 0, 0
    for episode in episodes:
        rewards = torch.tensor(
            [e["reward"] for e in episodes if e["task_id"] == episode["task_id"]]
        )
        advantage = (episode["reward"] - rewards.mean()) / (rewards.std() + 1e-6)
        assert len([*turns(episode)]) == 8
        for sequence, start, end in turns(episode):
            logprobs = reference_logprobs(reference, sequence["tokens"][:end])[start - 1 :]
            loss, tokens = loss - advantage * logprobs.sum(), tokens + end - start
    (loss / tokens).backward()
    expected = -rate * torch.cat([weight.grad.flatten() for weight in reference.parameters()])
    assert (change(result["model_dir"], model) - expected).norm() < 1e-3 * expected.norm()


def test_a_skyrl_environment_trains_from_skyrls_own_columns(tmp_path, warm):
    model = make_scripted_model(tmp_path / "model", [["#### 1", "#### 2", "no idea"]])
    row = {
        "data_source": "openai/gsm8k",
        "env_class": "gsm8k_multi_turn",
        "reward_spec": {"method": "rule", "ground_truth": "2"},
        "extra_info": {"split": "train", "max_turns": 3},
    }
    rows = [row | {"prompt": [{"role": "user", "content": f"{n + 2} - {n}?"}]} for n in range(8)]
    pq.write_table(pa.Table.from_pylist(rows), data := tmp_path / "train.parquet")
    overrides = ("env=skyrl", "reward=env", "train.steps=2", "rollout.max_turns=3")
    overrides += (f"data.eval={data}", "eval.at_start=false")
    run = Run(tmp_path, model, data, *overrides, launcher=warm).finish()
    assert [(line["version"], line["episodes"]) for line in run.evals] == [(2, 8)]
    run.assert_whole(steps=2, max_lag=1, tasks=8)
    episodes = run.episodes(1) + run.episodes(2)
    assert {e["turns"] for e in episodes} == {1, 2, 3}
    pieces = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    spelling = {piece["id"]: piece["content"] for piece in pieces}
    for episode in episodes:
        said = [spelling[sequence["tokens"][start]] for sequence, start, _ in turns(episode)]
        assert len(episode["sequences"]) == 1 and "#### 2" not in said[:-1]
        # skyrl-gym gives 1 for the answer, and 0.2 / max_turns for a wrong one in the right form.
        expected = said.count("#### 2") + said.count("#### 1") * 0.2 / 3
        assert episode["reward"] == pytest.approx(expected)
    assert all(line["grad_norm"] > 0 for line in run.metrics)
