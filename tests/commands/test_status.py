"""`offbeat status`, on live, killed, failed and finished runs."""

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
