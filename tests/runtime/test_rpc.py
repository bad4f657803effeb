"""Calls between processes."""

import asyncio

import pytest

from offbeat import RunError
from offbeat.configs.compose import compose
from offbeat.configs.sections.data import DataConfig
from offbeat.rollout.data.dataset import TaskLimits, load_dataset
from offbeat.rollout.data.tasks import DataTask
from offbeat.runtime import rpc
from offbeat.runtime.deadlines import all_within


def test_a_stuck_learner_rank_is_named():
    peers = [rpc.Peer(None, rpc.Address(f"learner-{n}", "here", ""), "") for n in range(2)]

    async def run():
        await all_within(0.5, {peers[0]: asyncio.sleep(0), peers[1]: asyncio.Event().wait()})

    with pytest.raises(RunError, match=r"^learner-1 on here did not finish within run.timeout_s"):
        asyncio.run(run())


@pytest.mark.parametrize(
    "settings", [{}, {"prompt_template": "{prompt}"}, {"prompt_template": "{id}"}]
)
def test_tasks_from_a_table_with_semicolons_reach_the_actors(tmp_path, settings):
    (path := tmp_path / "tasks.csv").write_text("id;prompt;answer;sandbox_image\na;Hi, you;1,5;b")
    tasks = load_dataset(DataConfig(str(path), **settings), None, TaskLimits(9, 1, 9, bool)).train
    assert rpc.decoder(list[DataTask])(rpc.encode(tasks)) == tasks


def test_values_of_any_type_in_a_config_reach_the_roles():
    free = ("data.chat_template_kwargs", "harness.env_args", "method.custom.params")
    settings = [f"{key}={{a:false,b:[0.5,x],c:{{d:null}}}}" for key in free]
    config = compose(["recipe=quickstart", "env=skyrl", "method.custom.loss=a.py:f", *settings])
    assert rpc.decoder(type(config))(rpc.encode(config)) == config
