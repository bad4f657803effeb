"""Agents, LoRA, a critic, experts and deltas, each with torchrun, SGLang, recovery and a resume."""

import signal

import pytest

from tests.support.running import ROOT, Run, warm_torchrun
from tests.support.tiny import make_model

AGENTS = ROOT / "tests/support/sample_agents.py"
SHARED = (f"agent={AGENTS}:two_turns", "rollout.max_new_tokens=16", "method=ppo", "parallel.ep=2")
# LoRA has no whole weights to take a delta of, so the two can't share a run.
MIXES = {
    "lora": (("lora.rank=8", "train.lr=1e-3"), 1e-9),
    "delta": (
        ("sync.transport=delta", "model.dtype=bf16", "train.lr=5e-6", "sync.verify_every=1"),
        1e-2,
    ),
}


@pytest.mark.sglang
@pytest.mark.parametrize("mix", MIXES)
def test_a_run_outlives_its_engine_and_resumes(mix, tmp_path, tasks_file, sglang_python):
    base = make_model(tmp_path / "base", "qwen3_moe", hidden_size=128)
    own, most_mismatch = MIXES[mix]
    job = (*SHARED, *own, "engine=sglang", f"engine.python={sglang_python}")
    launcher = warm_torchrun(2)
    with Run(tmp_path, base, tasks_file, *job, "train.steps=1000", launcher=launcher) as run:
        run.wait_for_step(2)
        run.role("engine-0").kill()
        run.wait_for_output("engine-0 has joined")
        run.wait_for_step(len(run.metrics) + 3)
        run.process.send_signal(signal.SIGTERM)
        run.process.wait(120)
    saved = len(run.metrics)
    assert run.checkpoints == [saved], run.output
    run = Run(tmp_path, base, tasks_file, *job, f"train.steps={saved + 3}", launcher=launcher)
    assert "resume  from" in run.finish().output
    run.assert_whole(saved + 3, max_lag=1)
    fresh = [line["mismatch/kl"] for line in run.metrics if line["lag/max"] == 0]
    assert len(fresh) >= 2 and max(fresh) < most_mismatch  # at the start, and after the resume
    for line in run.metrics:
        assert line["turns/mean"] == 2
        assert line["grad_norm"] > 0 and line["critic/grad_norm"] > 0
