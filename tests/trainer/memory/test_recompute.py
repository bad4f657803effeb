"""`train.recompute=auto` takes the cheapest choice that fits."""

import random

import pytest

from offbeat.configs.compose import compose
from offbeat.trainer.memory.estimate import LearnerMemory
from offbeat.trainer.memory.recompute import choose_recompute
from offbeat.trainer.model.splits import chunk_layers
from tests.support.published import RECIPES, architecture

GB = 10**9


def memory_of(folder, overrides, longest):
    config = compose(overrides.split())
    model = architecture(config.model.path, folder)
    return LearnerMemory(config, model, config.parallel.dp or 1, longest, 2)


@pytest.mark.parametrize("recipe", [name for name, *_ in RECIPES])
def test_the_choice_fits_and_no_fewer_layers_would(tmp_path, recipe):
    rng = random.Random(recipe)
    memory = memory_of(tmp_path, f"recipe={recipe}", rng.randint(1000, 40000))
    most = max(chunk_layers(memory.model, memory.config.parallel))
    least, all_kept = memory.needed(True), memory.needed(False)
    assert choose_recompute(memory, all_kept) is False
    assert choose_recompute(memory, least - 1) is True
    for room in (rng.uniform(least, all_kept) for _ in range(20)):
        choice = choose_recompute(memory, room)
        assert memory.needed(choice) <= room
        if choice != "selective":
            layers = most if choice is True else choice
            assert all(memory.needed(fewer) > room for fewer in [False, *range(1, layers)])


def test_only_the_mlps_are_recomputed_where_attention_is_the_dear_part(tmp_path):
    job = "recipe=qwen3-30b-a3b train.microbatch_tokens=40000"
    long, short = memory_of(tmp_path, job, 40000), memory_of(tmp_path, "recipe=qwen3-8b", 500)
    assert choose_recompute(long, long.needed("selective")) == "selective"
    assert type(choose_recompute(short, short.needed("selective"))) is int


@pytest.mark.parametrize(("text", "value"), [("false", False), ("true", True), ("1", 1)])
def test_a_given_value_is_kept(tmp_path, text, value):
    memory = memory_of(tmp_path, f"recipe=qwen3-8b train.recompute={text}", 4096)
    assert choose_recompute(memory, 0) is choose_recompute(memory, 1000 * GB) is value
