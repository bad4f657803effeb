"""The learner's memory under each layout, and the refusal of a model that can't fit."""

import re

import pytest

from offbeat import ConfigError
from offbeat.configs.compose import compose
from offbeat.launch.placement.devices import place
from offbeat.launch.placement.memory import (
    check_memory,
)
from offbeat.runtime.machine import Machine
from offbeat.trainer.memory.state import learner_bytes
from tests.support.published import architecture

GB = 10**9
BF16 = 2


def laid_out(folder, name, overrides):
    config = compose([f"model.path={name}", "data.train=d", "engine=sglang", *overrides.split()])
    return config, architecture(name, folder), place(config, [Machine(64, 8)])


# Qwen3-8B has layers of 0.193 billion parameters, and 0.622 in each of its two embeddings.
# Qwen3-30B-A3B has 28.991 billion in experts, and 1.541 elsewhere.
@pytest.mark.parametrize(
    ("name", "overrides", "gigabytes"),
    [
        ("8B", "", 8.191 * 18),
        ("8B", "parallel.cp=2 parallel.dp=2", 8.191 * (6 + 12 / 4)),
        ("8B", "parallel.dp=4 train.optimizer=sgd", 8.191 * 10),
        ("8B", "parallel.tp=2 train.offload_optimizer=true", 8.191 / 2 * 10),
        ("8B", "lora.rank=16", 8.191 * 2 + 0.0436 * 18),
        (
            "8B",
            "parallel.pp=2 parallel.vpp=2 parallel.stage_layers=[1,10,5,20]",
            (30 * 0.193 + 0.622) * 18,
        ),
        (
            "30B-A3B",
            "parallel.tp=2 parallel.ep=4 parallel.dp=4",
            28.991 / 4 * (6 + 12 / 2) + 1.541 / 2 * (6 + 12 / 4),
        ),
    ],
)
def test_the_learners_memory_follows_the_layout(tmp_path, name, overrides, gigabytes):
    config, model, placement = laid_out(tmp_path, f"Qwen/Qwen3-{name}", overrides)
    assert learner_bytes(config, model, placement.dp, BF16) == pytest.approx(gigabytes * GB, 1e-3)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("8B", "", "needs 147 GB before activations, and has 80. Raise parallel.tp"),
        ("235B-A22B", "lora.rank=8 parallel.ep=4", "Raise parallel.ep or parallel.pp."),
        ("235B-A22B", "lora.rank=8 parallel.ep=16", "470 GB for weights alone, and has 80. Use"),
    ],
)
def test_a_model_that_cannot_fit_the_gpus_is_refused(tmp_path, name, overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        check_memory(*laid_out(tmp_path, f"Qwen/Qwen3-{name}", overrides), BF16, 80 * GB)
