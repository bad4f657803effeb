"""A launch resolves `train.recompute=auto` for its GPUs, and the run's config keeps `auto`."""

import dataclasses
import io
from types import SimpleNamespace

import pytest

from offbeat import ConfigError
from offbeat.configs.compose import compose
from offbeat.launch.launchers.local import LocalCluster
from offbeat.launch.monitor.display import Display
from offbeat.launch.placement.devices import place
from offbeat.launch.preflight import preflight, resolve_config, with_recompute
from offbeat.runtime.machine import Machine
from tests.support.published import architecture
from tests.support.running import tiny_job

GB = 10**9


def test_a_launch_chooses_for_its_gpus_and_keeps_auto(tmp_path, model_dir, tasks_file):
    config, _ = resolve_config(compose(tiny_job(model_dir, tasks_file)))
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
