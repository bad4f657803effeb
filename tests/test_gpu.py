"""What needs a GPU, beside the CUDA cases of test_parity.py."""

import importlib.util
import os

import pytest
import torch

from tests.running import Run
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
