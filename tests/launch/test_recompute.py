"""`train.recompute=auto` takes the cheapest choice that fits, and a run keeps `auto`."""

import dataclasses
import io
import random
from types import SimpleNamespace

import pytest

from offbeat import ConfigError
from offbeat.configs.compose import compose
from offbeat.launch.launchers.local import LocalCluster
from offbeat.launch.monitor.display import Display
from offbeat.launch.placement.devices import Machine, place
from offbeat.launch.preflight import preflight, settle, with_recompute
from offbeat.trainer.memory.estimate import LearnerMemory
from offbeat.trainer.memory.recompute import choose_recompute
from offbeat.trainer.model.splits import chunk_layers
from tests.support.published import RECIPES, architecture
from tests.support.running import tiny_job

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


def test_a_launch_chooses_for_its_gpus_and_keeps_auto(tmp_path, model_dir, tasks_file):
    config, _ = settle(compose(tiny_job(model_dir, tasks_file)))
    job = preflight(config, LocalCluster(config, "token"))
    assert job.learner_config.train.recompute is False

    config = compose(["recipe=qwen3-8b"])
    job = dataclasses.replace(
        job,
        config=config,
        architecture=architecture(config.model.path, tmp_path),
        dtype="bfloat16",
        placement=place(config, [Machine(8, 96)]),
    )

    def on(gigabytes, job=job):
        cluster = SimpleNamespace(machines=lambda: [Machine(8, 96, gigabytes * GB)])
        return with_recompute(job, cluster)

    assert on(80).recompute is False
    assert on(0).recompute is True, "the size of a user's own Ray cluster's GPUs is unknown"
    assert on(80, dataclasses.replace(job, is_served=True)).recompute, "clients fill the context"
    small, stream = on(52), io.StringIO()
    assert 1 < small.learner_config.train.recompute < 18
    assert small.config.train.recompute == "auto"
    with Display(stream).running(small, step=0):
        assert f"recompute of {small.recompute} layers a chunk (auto)" in stream.getvalue()


def test_a_stored_tinker_run_may_have_the_earlier_default():
    job = ["model.path=m", "data.train=d", "backend=tinker"]
    compose([*job, "train.recompute=false"])
    with pytest.raises(ConfigError, match=r"train\.recompute has no effect"):
        compose([*job, "train.recompute=true"])
