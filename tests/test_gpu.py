"""What needs a GPU, beside the CUDA cases of test_parity.py."""

import importlib.util
import os

import pytest
import torch

from tests.running import Run, paused_in
from tests.tiny import make_model

pytestmark = pytest.mark.gpu


def needs(gpus):
    return pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPUs")


@pytest.mark.parametrize("engine", ["embedded", "sglang"])
@pytest.mark.parametrize(
    ("gpus", "layout", "transport"),
    [
        pytest.param(1, [], "disk", id="one-shared-gpu", marks=needs(1)),
        pytest.param(2, [], "broadcast", id="nccl-broadcast", marks=needs(2)),
        pytest.param(
            5, ["parallel.tp=2", "parallel.pp=2"], "broadcast", id="tp2-pp2", marks=needs(5)
        ),
    ],
)
def test_engines_follow_the_learner(tmp_path, tasks_file, engine, gpus, layout, transport):
    if engine == "sglang" and not importlib.util.find_spec("sglang"):
        pytest.skip("SGLang is not installed")
    # SGLang's attention kernels need a head size of 64 or more.
    model = make_model(
        tmp_path / "model", "qwen3", hidden_size=256, head_dim=64, initializer_range=0.02
    )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4").split(",")
    env = {"CUDA_VISIBLE_DEVICES": ",".join(visible[:gpus])}
    settings = (f"engine={engine}", "staleness.max_lag=0", "sync.verify_every=1", "train.steps=6")
    run = Run(tmp_path, model, tasks_file, *settings, *layout, env=env).finish()
    assert "on cuda" in run.output and "bfloat16" in run.output
    assert f"synced by {transport}" in run.output
    assert all(line["mismatch/kl"] < 1e-3 for line in run.metrics)
    assert run.metrics[-1]["reward/mean"] > run.metrics[0]["reward/mean"]


@pytest.mark.parametrize("gpus", [pytest.param(n, marks=needs(n)) for n in (1, 3)])
def test_an_engine_and_the_learner_are_killed(tmp_path, tasks_file, gpus):
    """On three GPUs, the other engine must come out of a broken NCCL broadcast."""
    model = make_model(tmp_path / "model", "qwen3", hidden_size=256, head_dim=64)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(",")
    env = {"CUDA_VISIBLE_DEVICES": ",".join(visible[:gpus])}
    settings = ("train.steps=40", "checkpoint.every=4", "run.stall_timeout_s=30")
    with Run(tmp_path, model, tasks_file, *settings, "sync.bucket_mb=0.01", env=env) as run:
        run.wait_for_output("saved step")
        engine = run.role("engine-0")
        with paused_in(run, "sync", delay_s=0.02):
            engine.kill()
        run.wait_for_step(len(run.metrics) + 3)
        assert "Restart" not in run.output
        run.role("learner-0").kill()
        run.finish()
    assert "resume  from" in run.output
    run.assert_whole(40, max_lag=1)
