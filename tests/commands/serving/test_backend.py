"""`backend=tinker`, against our own server."""

import contextlib
import json

import pytest

from offbeat.runtime.network import reserve_port, url_of
from tests.commands.serving.reference import relative_error, weights_in
from tests.commands.serving.server import Server
from tests.support.references import with_adapter
from tests.support.running import ROOT, Run, assert_holds_no

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory, model_dir, warm):
    folder = tmp_path_factory.mktemp("service")
    with Server(folder, model_dir, name=str(model_dir), launcher=warm) as server:
        yield server


def test_a_resumed_run_ends_with_the_adapter_that_megatron_gets_from_its_episodes(
    service, model_dir, tasks_file, tmp_path, warm
):
    job = ["lora.rank=4", "method.kl.coef=0.05", "train.minibatches=2", "train.lr=1e-3"]
    theirs = [*job, "backend=tinker", "run.record=all", "checkpoint.every=1", "checkpoint.keep=1"]
    theirs += [f"data.eval={tasks_file}", "train.steps=8"]
    with Run(tmp_path, model_dir, tasks_file, *theirs, launcher=warm, env=service.env) as run:
        run.wait_for_step(2)
        run.process.terminate()
        run.finish(code=75)
    run = Run(tmp_path, model_dir, tasks_file, *theirs, launcher=warm, env=service.env).finish()
    assert "resume  from the checkpoint of step" in run.output
    run.assert_whole(8, max_lag=1)
    assert run.evals[-1]["version"] == 8 and run.metrics[0]["mismatch/kl"] < 1e-8
    assert_holds_no(service.key, run.dir)
    with_adapter(model_dir, run.dir / "model")

    settings = *job, f"data.replay={run.dir}", "train.steps=8"
    replay = Run(tmp_path / "replay", model_dir, tasks_file, *settings, launcher=warm).finish()
    for name in ("loss", "grad_norm"):
        expected = [line[name] for line in replay.metrics]
        assert [line[name] for line in run.metrics] == pytest.approx(expected, rel=2e-3, abs=1e-5)
    ours, megatrons = weights_in(run.dir / "model"), weights_in(replay.dir / "model")
    assert relative_error(ours, megatrons, dict.fromkeys(ours, 0)) < 0.01

    listed = service.rest.list_user_checkpoints().result().checkpoints
    states = {c.tinker_path for c in listed if c.checkpoint_type == "training"}
    files = run.dir.glob("checkpoints/*/learner/tinker.json")
    assert states == {json.loads(file.read_text())["path"] for file in files}


def test_an_agent_trains(service, model_dir, tasks_file, tmp_path, warm):
    job = "backend=tinker", f"agent={ROOT}/tests/support/sample_agents.py:two_turns"
    run = Run(tmp_path, model_dir, tasks_file, *job, launcher=warm, env=service.env).finish()
    assert all(line["tokens/trained"] and not line["episodes/failed"] for line in run.metrics)
    assert run.metrics[0]["mismatch/kl"] < 1e-8


def test_a_wrong_address_key_or_rank_is_named(service, model_dir, tasks_file, tmp_path, warm):
    def refusal(*settings, **env):
        settings = "backend=tinker", *settings
        run = Run(tmp_path, model_dir, tasks_file, *settings, launcher=warm, env=service.env | env)
        return run.finish(2, 120).output

    with contextlib.closing(reserve_port()) as unused:
        assert "can't be reached" in refusal(TINKER_BASE_URL=url_of(unused))
    assert "TINKER_API_KEY" in refusal(TINKER_API_KEY="tml-wrong")
    assert "serve.max_rank=64" in refusal("lora.rank=65")
