"""Each GPU recipe fills its nodes and fits their memory. docs/clusters.md has these figures."""

import re

import pytest

from offbeat import ConfigError
from offbeat.configs.compose import compose
from offbeat.launch.launchers.ray_cluster import bundles
from offbeat.launch.placement.devices import Machine, place
from offbeat.launch.placement.memory import (
    cache_bytes,
    cache_bytes_per_token,
    check_memory,
    engine_bytes,
    training_room,
)
from offbeat.trainer.memory.estimate import LearnerMemory
from offbeat.trainer.memory.recompute import choose_recompute
from offbeat.trainer.memory.state import learner_bytes
from offbeat.trainer.model.adapters import check_lora
from offbeat.trainer.model.checkpoint import parameter_count
from offbeat.trainer.model.splits import check_engine, check_learner
from tests.support.published import PROMPT_TOKENS, RECIPES, architecture
from tests.support.running import ROOT

GB = 10**9
BF16 = 2


@pytest.mark.parametrize(("recipe", "nodes", "gpus", "gpu_gb", "billions"), RECIPES)
def test_a_recipe_fills_its_nodes_and_fits(tmp_path, recipe, nodes, gpus, gpu_gb, billions):
    config = compose([f"recipe={recipe}"])
    model = architecture(config.model.path, tmp_path)
    assert round(parameter_count(model) / 1e9, 1) == billions
    check_learner(model, config.parallel)
    check_engine(model, config.engine)
    check_lora(model, config.lora)
    longest = PROMPT_TOKENS + config.rollout.max_new_tokens
    assert longest <= model.max_position_embeddings

    placement = place(config, [Machine(gpus, 96)] * nodes)
    assert [bundle["GPU"] for bundle in bundles(placement).values()] == [gpus] * nodes
    assert placement.transport == ("disk" if gpus == 1 else "broadcast")
    check_memory(config, model, placement, BF16, gpu_gb * GB)

    state = learner_bytes(config, model, placement.dp, BF16)
    learner = LearnerMemory(config, model, placement.dp, longest, BF16)
    room = training_room(config, model, placement.shares_gpus, BF16, gpu_gb * GB)
    recompute = choose_recompute(learner, room)
    assert learner.needed(recompute) <= room
    weights, cache = (
        engine_bytes(config, model, BF16),
        cache_bytes(config, model, BF16, gpu_gb * GB),
    )
    episodes = cache / cache_bytes_per_token(config, model, BF16) / longest
    assert episodes > 2 * config.rollout.samples_per_prompt

    sizes = (state, learner.peak(recompute), learner.needed(recompute), weights, cache)
    figures = [f"`{str(recompute).lower()}`", *(f"{size / GB:.0f}" for size in sizes)]
    row = f"| `{recipe}` | {' | '.join(figures)} | {int(episodes)} |"
    assert row in (ROOT / "docs/clusters.md").read_text()


def test_a_lora_recipe_keeps_its_learning_rate():
    assert compose(["recipe=qwen3-0.6b-lora", "lora.rank=8"]).train.lr == 1e-5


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
