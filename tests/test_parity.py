"""The layout doesn't change the update: real Megatron against transformers on one process."""

import functools
import json
import subprocess
from pathlib import Path

import pytest
import torch

from tests.running import ROOT, torchrun
from tests.tiny import FAMILIES, LLAMA3_ROPE, load_reference, make_model

MODELS = (*[*FAMILIES][:3], "llama3")
# Layouts by process count, as (TP, PP). The processes left over are data-parallel replicas.
LAYOUTS = {1: [(1, 1)], 2: [(2, 1), (1, 1), (1, 2)], 4: [(2, 2), (4, 1)]}


def case(device, size, tp, pp, model):
    marks = []
    if device == "cuda":
        too_few = torch.cuda.device_count() < size
        marks = [pytest.mark.gpu, pytest.mark.skipif(too_few, reason=f"needs {size} GPUs")]
    name = f"{device}-tp{tp}-pp{pp}-dp{size // tp // pp}-{model}"
    return pytest.param((device, size, f"{tp},{pp}"), model, id=name, marks=marks)


CASES = [
    case(device, size, *layout, model)
    for device in ("cpu", "cuda")
    for size, layouts in LAYOUTS.items()
    for layout in layouts
    for model in MODELS
    if size <= 2 or model.startswith("qwen")  # these two have every kind of parameter
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in MODELS[:3]:
        make_model(folder / family, family, shard_size="40KB" if family == "qwen2" else "1GB")
    make_model(folder / "llama3", rope_parameters=LLAMA3_ROPE, tie_word_embeddings=False)
    return folder


@functools.cache
def measure(models: Path, device, size):
    out = models.parent / f"parity-{device}-{size}"
    out.mkdir()
    layouts = [f"{tp},{pp}" for tp, pp in LAYOUTS[size]]
    command = [*torchrun(size), "-m", "tests.parity_worker", models, out, device, *layouts]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done, [json.loads(path.read_text()) for path in out.glob("*.json")]


@pytest.mark.parametrize(("layout", "model"), CASES)
def test_learner_matches_transformers(models, layout, model):
    device, size, name = layout
    done, reports = measure(models, device, size)
    assert done.returncode == 0, done.stderr[-6000:]
    ranks = [report[f"{name}/{model}"] for report in reports]
    assert len(ranks) == size
    # Transformer Engine multiplies float32 in TF32.
    tolerance = 1e-4 if device == "cpu" else 1e-2
    for errors in ranks:
        exact = {k: v for k, v in errors.items() if k.startswith(("gradient", "norm", "logprobs"))}
        assert len(exact) == 18
        assert max(exact.values()) < tolerance, exact
        assert errors["round trip"] == 0
        assert errors["adam norm"] < tolerance
        assert errors["adam step"] < 50 * tolerance  # Adam magnifies noise in tiny gradients
        assert errors["skipped"]
        if model.startswith("qwen"):  # one has tied embeddings, and the other biases
            assert errors["export torch.float32"] and errors["export torch.bfloat16"]
            noise = 0 if device == "cpu" else 0.1  # GPU kernels aren't deterministic
            assert max(errors[f"resume same torch.{t}"] for t in ("float32", "bfloat16")) <= noise
            assert errors["resume other torch.float32"] < 50 * tolerance
        assert errors["bf16 gradient"] < 0.1 and errors["bf16 adam norm"] < 0.05

    tp, pp = map(int, name.split(","))
    gathered = sorted(tensor for errors in ranks for tensor in errors["names"])
    expected = [tensor for tensor, _ in load_reference(models / model).named_parameters()]
    assert gathered == sorted(expected * (size // tp // pp))
