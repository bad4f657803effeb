"""What needs a GPU, beside the CUDA cases of test_parity.py."""

import importlib.util

import pytest
import torch

from offbeat.runtime.machine import gpu_names
from tests.support.running import Run, paused_in
from tests.support.tiny import make_model

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]


# SGLang's attention kernels need a head size of 64 or more, and FP8 works on blocks of 128.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.02}
SHAPES = {"qwen3": SHAPE, "qwen3_moe": SHAPE | {"moe_intermediate_size": 128}}
LEAN = "train.recompute=true train.offload_optimizer=true"
PLAIN = "train.plain_kernels=[attention,logprobs,swiglu,rotary,experts]"


def needs(gpus):
    return pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPUs")


def needs_package(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}")


def needs_capability(*lowest):
    is_enough = torch.cuda.is_available() and torch.cuda.get_device_capability() >= lowest
    return pytest.mark.skipif(not is_enough, reason=f"needs compute capability {lowest}")


def first_gpus(count):
    names = gpu_names(torch.cuda.device_count())
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[:count])}


def case(name, gpus, overrides="", family="qwen3", marks=()):
    return pytest.param(gpus, family, overrides.split(), id=name, marks=[needs(gpus), *marks])


@pytest.fixture
def learn(tmp_path, tasks_file):
    """A short job in which each sync is verified, and the engines agree with the learner."""

    def learn(gpus, family, overrides, most_kl=1e-3):
        model = make_model(tmp_path / "model", family, **SHAPES[family])
        settings = ["staleness.max_lag=0", "train.steps=8", *overrides]
        if "lora.rank" not in " ".join(overrides):
            settings.append("sync.verify_every=1")
        run = Run(tmp_path, model, tasks_file, *settings, env=first_gpus(gpus))
        run.finish(timeout_s=1500)  # SGLang compiles kernels at its first start
        assert "on cuda" in run.output and "bfloat16" in run.output
        assert "failed its check" not in run.output  # a tuned kernel that fell back
        assert all(line["mismatch/kl"] < most_kl for line in run.metrics)
        rewards = [line["reward/mean"] for line in run.metrics]
        assert sum(rewards[-2:]) > sum(rewards[:2])
        return run

    return learn


@pytest.mark.parametrize(
    "engine", ["embedded", pytest.param("sglang", marks=needs_package("sglang"))]
)
@pytest.mark.parametrize(
    ("gpus", "family", "overrides"),
    [
        case("one-shared-gpu", 1),
        case("plain-kernels", 1, PLAIN, "qwen3_moe"),
        case("lora", 1, "lora.rank=16"),
        case("moe-recompute-offload", 1, LEAN, "qwen3_moe"),
        case("critic-and-reference", 1, "method=[vapo,kl_k3,aent,high_entropy_tokens]"),
        case("nccl-broadcast", 2),
        case("critic-dp2", 3, "method=[ppo,bema_ref] method.reference.every=2 parallel.dp=2"),
        case("moe-ep2", 3, "parallel.ep=2", "qwen3_moe"),
        case("cp2-overlap", 3, "parallel.cp=2 parallel.overlap_grad_reduce=true"),
        case("lora-tp2", 3, "lora.rank=16 parallel.tp=2"),
        case("tp2-pp2", 5, "parallel.tp=2 parallel.pp=2"),
        case("moe-ep2-pp2-vpp2", 5, "parallel.ep=2 parallel.pp=2 parallel.vpp=2", "qwen3_moe"),
    ],
)
def test_engines_follow_the_learner(learn, engine, gpus, family, overrides):
    run = learn(gpus, family, [f"engine={engine}", *overrides])
    by_files = gpus == 1 or "lora.rank=16" in overrides
    assert f"synced by {'disk' if by_files else 'broadcast'}" in run.output


@needs_package("sglang")
@pytest.mark.parametrize(
    ("gpus", "family", "overrides"),
    [
        case("dense", 1),
        case("lora", 1, "lora.rank=16"),
        case("moe", 2, "parallel.ep=2 engine.tp=2 engine.ep=2", "qwen3_moe"),
    ],
)
def test_sglang_and_the_learner_take_turns(learn, gpus, family, overrides):
    run = learn(gpus, family, ["engine=sglang", "engine.colocate=true", *overrides])
    assert "taking turns" in run.output


@needs_package("transformer_engine")
@pytest.mark.parametrize(
    ("gpus", "family", "overrides"),
    [
        case("off", 1, "train.transformer_engine=false"),
        case("fused-attention", 1, "train.fused_attention=true"),
        case("fused-attention-cp2", 3, "train.fused_attention=true parallel.cp=2"),
        case("fp8-tensorwise", 1, "train.fp8=tensorwise", marks=[needs_capability(8, 9)]),
        case("fp8-blockwise-moe", 1, "train.fp8=blockwise", "qwen3_moe", [needs_capability(9, 0)]),
    ],
)
def test_transformer_engine_options(learn, gpus, family, overrides):
    """Where it is installed, the other tests use its layers too."""
    learn(gpus, family, overrides, most_kl=1e-2 if "fp8" in overrides[0] else 1e-3)


@pytest.mark.parametrize("gpus", [pytest.param(n, marks=needs(n)) for n in (1, 3)])
def test_an_engine_and_the_learner_are_killed(tmp_path, tasks_file, gpus):
    """On three GPUs, the other engine must come out of a broken NCCL broadcast."""
    model = make_model(tmp_path / "model", "qwen3", hidden_size=256, head_dim=64)
    env = first_gpus(gpus)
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
