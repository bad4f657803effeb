"""The run folder's lock, its checkpoints, and the checks before a resume."""

import os
import subprocess
import sys
import threading
import time

import pytest

from offbeat import ConfigError, DataError
from offbeat.cli import main
from offbeat.configs.compose import compose, to_yaml
from offbeat.launch.storage import checkpoints, code_copy, resume
from offbeat.launch.storage.checkpoints import Progress
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.rollout.engines import engine_list
from offbeat.runtime import lock
from offbeat.runtime.files import append_lines, read_lines
from offbeat.weight_sync.ledger import Lease, LedgerState
from tests.support.running import tiny_job

BASE = ["model.path=m", "data.train=d"]


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.create()
    folder.config.write_text(to_yaml(compose(BASE)))
    return folder


def save(folder, step, leases=()):
    progress = Progress(LedgerState(step, 0, tuple(leases)), [], None, None)
    checkpoints.commit(folder, checkpoints.begin(folder, step), progress)


@pytest.fixture
def other_node(monkeypatch):
    """Stands in for holders whose processes we can't see, and whose beats come fast."""
    monkeypatch.setattr(lock, "_pid_space", lambda: None)
    monkeypatch.setattr(lock, "BEAT_S", 0.02)
    monkeypatch.setattr(lock, "STALE_S", 1.0)


def test_a_folder_of_the_users_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ConfigError, match="would overwrite"):
        RunFolder(tmp_path).check_usable()


def test_a_live_run_holds_its_folder_and_a_killed_one_does_not(folder, capsys):
    code = "import sys, pathlib; from offbeat.runtime import lock\n"
    code += "with lock.hold(pathlib.Path(sys.argv[1]), print): print(flush=True); input()"
    command = [sys.executable, "-c", code, folder.lock]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert main(["train", *BASE, f"run.dir={folder.path}"]) == 2
        assert f"is in use by pid {holder.pid}" in capsys.readouterr().err
        holder.kill()
    with lock.hold(folder.lock, pytest.fail):  # with no wait to announce
        assert len(list(folder.lock.iterdir())) == 1
    assert not folder.lock.exists()


def test_a_holder_on_another_node_is_known_by_its_beat(folder, other_node):
    with (
        lock.hold(folder.lock, print),
        pytest.raises(ConfigError, match="in use"),
        lock.hold(folder.lock, print),
    ):
        pass


def test_of_many_who_find_a_dead_nodes_lock_one_gets_it(folder, other_node):
    folder.lock.mkdir()
    (folder.lock / "7").write_text('{"host":"gone","pid":1,"started":0,"pid_space":"other"}')
    os.utime(folder.lock / "7", (time.time() + 3600,) * 2)  # its clock was wrong, too
    outcomes, all_tried = [], threading.Barrier(6, timeout=60)

    def contend():
        try:
            with lock.hold(folder.lock, print):
                outcomes.append("held")
                all_tried.wait()
        except ConfigError:
            outcomes.append("refused")
            all_tried.wait()

    threads = [threading.Thread(target=contend) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["held"] + ["refused"] * 5


def test_pruning_keeps_the_last_and_the_best(folder):
    for step in range(1, 6):
        save(folder, step)
    checkpoints.prune(folder, keep=3, scores={2: 0.9}, spared=1)
    assert len(checkpoints.saved(folder)) == 5
    checkpoints.prune(folder, keep=2, scores={1: 0.2, 2: 0.9, 3: 0.4, 5: 0.1, 9: 1.0})
    assert sorted(os.listdir(folder.checkpoints)) == [f"step-00000{n}" for n in (2, 4, 5)]  # noqa: PTH208


@pytest.mark.parametrize("torn", [b"", b'{"step": 5, "rew', b"\0\0\0\n\0"])
def test_rewinding_discards_what_is_newer_than_the_checkpoint(folder, torn):
    save(folder, 2)
    checkpoints.begin(folder, 4)  # killed while saving
    append_lines(folder.metrics, *({"step": step} for step in range(1, 5)))
    append_lines(folder.evals, *({"version": version} for version in (0, 2)))
    for path in (folder.metrics, folder.evals):
        path.write_bytes(path.read_bytes() + torn)
    names = ["step-000002.jsonl", "step-000003.jsonl", "step-000003.actor-0.jsonl.gz"]
    for name in names:
        (folder.episodes / name).touch()
    assert resume.rewind(folder).step == 2
    append_lines(folder.evals, {"version": 4})
    assert [line["step"] for line in read_lines(folder.metrics)] == [1, 2]
    assert [line["version"] for line in read_lines(folder.evals)] == [0, 2, 4]
    assert [path.name for path in folder.episodes.iterdir()] == names[:1]
    assert [path.name for path in folder.checkpoints.iterdir()] == ["step-000002"]


def test_damage_is_named_and_nothing_is_cut(folder):
    save(folder, 2)
    save(folder, 3)
    folder.metrics.write_text('{"step": 1}\n{"step"\n{"step": 3}\n')
    with pytest.raises(DataError, match=r"metrics.jsonl, line 2 is damaged"):
        resume.rewind(folder)
    assert folder.metrics.read_text().count("\n") == 3
    checkpoints.latest(folder).progress_file.write_text("{")
    with pytest.raises(DataError, match=r"move \S+step-000003 away"):
        resume.check_length(folder, 10)


def test_what_may_change_on_resume(folder):
    resume.check_config(folder, compose([*BASE, "train.lr=1"]))  # nothing is trained yet
    save(folder, 4, [Lease(20, 6)])
    resume.check_config(folder, compose([*BASE, "parallel.tp=2", "train.steps=7", "engine=sglang"]))
    with pytest.raises(ConfigError, match=r"train.seed was 0 and is now 1; staleness.max_lag was"):
        resume.check_config(folder, compose([*BASE, "train.seed=1", "staleness.max_lag=0"]))
    with pytest.raises(ConfigError, match="Use 6 or more"):
        resume.check_length(folder, 5)


def test_a_final_model_without_a_checkpoint_is_never_overwritten(folder):
    folder.model.mkdir()
    with pytest.raises(ConfigError, match="no checkpoint to go on from"):
        resume.check_length(folder, 200)
    save(folder, 10)  # and then it went on without checkpoints
    folder.result.write_text('{"steps": 100}')
    with pytest.raises(ConfigError, match="no checkpoint to go on from"):
        resume.check_length(folder, 200)


def test_submitted_code_is_what_runs(tmp_path, model_dir, tasks_file, monkeypatch):
    mine = tmp_path / "mine"
    (mine / "tools").mkdir(parents=True)
    files = {
        "grade.py": "import helper\ndef score(completion, task): return helper.value()",
        "helper.py": "from tools.read import number\ndef value(): return number() + 1",
        "tools/__init__.py": "",
        "tools/read.py": "from pathlib import Path\n"
        "def number(): return int(Path(__file__).with_name('n.txt').read_text())",
        "tools/n.txt": "40",
        "unrelated.py": "",
    }
    for name, text in files.items():
        (mine / name).write_text(text)
    folder = RunFolder(tmp_path / "run")
    job = [
        *tiny_job(model_dir, tasks_file),
        f"reward={mine}/grade.py:score",
        f"run.dir={folder.path}",
    ]
    assert main(["check", "--fetch", *job]) == 0
    copied = {str(path.relative_to(folder.code)) for path in folder.code.rglob("*.py")}
    assert copied == {"grade.py", "helper.py", "tools/__init__.py", "tools/read.py"}

    (mine / "helper.py").write_text("def value(): return 0")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for _ in ("the first start", "a requeue"):
        assert code_copy.snapshot_code(folder, compose(job)) == [mine / "helper.py"]
    code = "import sys, pathlib; from offbeat.rollout.user_code.importing import "
    code += "import_user_file as load\n"
    code += "sys.exit(load(*map(pathlib.Path, sys.argv[1:])).score('', {}))"
    assert (
        subprocess.run([sys.executable, "-c", code, mine / "grade.py", folder.code]).returncode
        == 41
    )
    # A job that saved nothing doesn't tie the next one to its code.
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert code_copy.snapshot_code(folder, compose(job)) == []
    assert (folder.code / "helper.py").read_text() == "def value(): return 0"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_list_of_engines_as_people_save_it(tmp_path, encoding):
    text = '# mine\r\n\r\n http://a:1/ \r\n"http://b:2", http://a:1 # again\r\n'
    assert engine_list.parse(text.encode(encoding), tmp_path) == ["http://a:1", "http://b:2"]
    with pytest.raises(ConfigError, match=r"line 2 holds 'a:1'"):
        engine_list.parse("\na:1".encode(encoding), tmp_path)
