"""`offbeat status`, and the sinks with their real libraries. Nothing here leaves the machine."""

import json
import os
import signal

import pytest

from offbeat.cli import main
from offbeat.reporting import history
from offbeat.runtime import lock
from tests.support.running import REWARDS, Folder, Run, wait_until


@pytest.fixture
def status(capsys):
    def ask(run, *flags):
        assert main(["status", str(run.dir), *flags]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if flags else text

    return ask


def test_status_follows_a_run_from_a_wait_to_its_end(
    status, warm, tmp_path, model_dir, tasks_file, monkeypatch
):
    rows, gate = [*map(json.loads, tasks_file.read_text().splitlines())], tmp_path / "gate"
    rows[5] |= {"metrics": str(gate), "until_step": 1}
    (tasks := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = [f"reward={REWARDS}:gated", "data.shuffle=false", "staleness.max_lag=0"]
    with Run(tmp_path, model_dir, tasks, *job, launcher=warm) as run:
        run.wait_for_step(1)
        wait_until(lambda: "Groups lacking: 1. Running: 1" in status(run), 60, "the wait")
        live = status(run, "--json")
        assert (live["state"], live["step"], live["steps"]) == ("training", 1, 3)
        assert live["learner"].startswith("waits for its batch") and "task t5" in live["learner"]
        health = {role["name"]: role["health"] for role in live["roles"]}
        assert health == {"learner-0": "up", "engine-0": "up", "actor-0": "up"}
        os.kill(json.loads((run.dir / "status.json").read_text())["pid"], signal.SIGKILL)
        run.process.wait(30)
    monkeypatch.setattr(history, "_HEARTBEAT_TIMEOUT_S", 0.5)
    assert "killed without a last word" in status(run)

    gate.write_text("\n")
    done = status(Run(tmp_path, model_dir, tasks, *job, launcher=warm).finish(), "--json")
    assert (done["state"], done["step"], done["roles"]) == ("finished", 3, [])


def test_status_gives_the_cause_of_a_failure(status, warm, tmp_path, model_dir, tasks_file):
    run = Run(tmp_path, model_dir, tasks_file, f"reward={REWARDS}:broken", launcher=warm).finish(1)
    failed = status(run, "--json")
    assert failed["state"] == "failed" and "no such column" in failed["error"]
    sweep = Folder(tmp_path)  # a folder of runs
    assert status(sweep).split() == f"run failed step {failed['step']} of 3".split()
    assert [trial["error"] for trial in status(sweep, "--json")["trials"]] == [failed["error"]]
    with lock.hold(run.dir / ".lock", print):
        assert status(run, "--json")["state"] == "starting"


@pytest.mark.parametrize("command", ["status", "report"])
def test_a_folder_that_is_no_run_is_refused(command, tmp_path, capsys):
    assert main([command, str(tmp_path)]) == 2
    assert str(tmp_path) in capsys.readouterr().err and not [*tmp_path.iterdir()]
    (tmp_path / "transcripts.txt").touch()
    assert main([command, str(tmp_path)]) == 2 and "offbeat eval" in capsys.readouterr().err


def tensorboard_curve(run, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.dir / "sinks/tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


def mlflow_curve(uri, name):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert run.data.params["train.lr"] == "0.003"
    return [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)]


@pytest.mark.slow
def test_each_sink_gets_every_step_once_across_a_resume(
    warm, tmp_path, model_dir, tasks_file, monkeypatch
):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    job = ["log.sinks=[tensorboard,wandb,mlflow]", "log.project=mine", "data.eval_fraction=0.1"]
    for steps in (2, 4):
        run = Run(tmp_path, model_dir, tasks_file, *job, f"train.steps={steps}", launcher=warm)
        assert "warning" not in run.finish().output
    rewards = [(line["step"], pytest.approx(line["reward/mean"])) for line in run.metrics]
    assert tensorboard_curve(run, "reward/mean") == rewards == mlflow_curve(uri, "reward/mean")
    score = f"eval/{run.evals[0]['set']}/score"
    assert [step for step, _ in mlflow_curve(uri, score)] == [e["version"] for e in run.evals]
    files = [*run.dir.glob("sinks/wandb/offline-*/*.wandb")]
    assert len(files) == 2 and len({file.name for file in files}) == 1
    sent = b"".join(file.read_bytes() for file in files)
    assert all(repr(line["reward/mean"]).encode() in sent for line in run.metrics)


def test_a_sink_that_fails_does_not_stop_the_run(warm, tmp_path, model_dir, tasks_file):
    env = {"MLFLOW_TRACKING_URI": "no-such-scheme://nowhere"}
    run = Run(tmp_path, model_dir, tasks_file, "log.sinks=[mlflow]", env=env, launcher=warm)
    run.finish().assert_whole(3, max_lag=1)
    assert "The mlflow sink has failed" in run.output
    assert "no-such-scheme" in (run.dir / "logs/mlflow.log").read_text()
