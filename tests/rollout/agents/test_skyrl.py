"""skyrl-gym's environments, as SkyRL's own source drives them."""

import sqlite3

import pytest


@pytest.mark.sandbox
def test_skyrls_text2sql_gets_the_reply_with_its_reasoning(tmp_path, warm_children):
    import offbeat
    from tests.support.tiny import make_scripted_model

    (folder := tmp_path / "data/spider/database/d").mkdir(parents=True)
    with sqlite3.connect(folder / "d.sqlite") as database:
        database.execute("CREATE TABLE t (a)")
    reply = "<think>Select one.</think><solution>SELECT 1</solution>"
    row = {"prompt": "q", "env_class": "text2sql", "db_id": "d", "data": "spider"}
    result = offbeat.evaluate(
        f"run.dir={tmp_path}/eval",
        model=make_scripted_model(tmp_path / "model", [[reply]]),
        data=[row | {"reward_spec": {"ground_truth": "SELECT 1"}}],
        env="skyrl",
        harness={"env_args": {"db_path": str(tmp_path / "data")}},
        sandbox={"mounts": [tmp_path / "data"]},
    )
    assert [figures["score"] for figures in result["sets"].values()] == [1]
