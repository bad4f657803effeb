"""Real Slurm and Ray. tests/with_slurm.sh gives these two nodes, and no network but loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from offbeat.cli import main
from offbeat.launch.launchers import ray_node
from offbeat.runtime.machine import Machine
from tests.support import warm
from tests.support.running import (
    ROOT,
    Folder,
    Run,
    assert_holds_no,
    tiny_job,
    wait_until,
    writer_of,
)
from tests.support.tiny import change

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def slurm(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def alive():
    processes = psutil.process_iter(["status", "cmdline"])
    living = {p for p in processes if p.info["status"] != psutil.STATUS_ZOMBIE}
    # A warm server's guard outlasts the tests, and may start just after the first has looked.
    return {
        p for p in living if not {"offbeat-guard", warm.__file__} <= {*(p.info["cmdline"] or ())}
    }


@pytest.fixture(scope="module", autouse=True)
def warm_roles():
    """Fork the roles from warm servers. Slurm, Ray and the controllers start for real."""
    path = [str(ROOT / "tests/support/warm_roles"), os.environ.get("PYTHONPATH")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(warm.FOLDER, warm.start_servers())
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, path)))
        yield


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    """No process and no temporary file, on either node."""
    if "OFFBEAT_TEST_CLUSTER" not in os.environ:
        pytest.fail("Run these with `make test-cluster`.")
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        before = {*psutil.process_iter()}  # with any warm server that is still its guard
        yield
        slurm("scancel", "--me")
        wait_until(lambda: not slurm("squeue", "--noheader"), 90, "an empty queue")
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not alive() - before, 15, "the end of all processes")
        assert not [process.info["cmdline"] for process in alive() - before]
        assert not list(Path(temporary).glob("ob-*"))


class Job(Folder):
    def __init__(self, folder, flags, overrides, env=None):
        script, env = ROOT / "slurm/launch.sh", os.environ | (env or {})
        self.id = slurm("sbatch", "--parsable", *flags, script, *overrides, cwd=folder, env=env)
        self._log = folder / f"slurm-{self.id}.out"
        super().__init__(folder / f"runs/slurm-{self.id}")

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", self.id))[1]

    def wait_for(self, condition, what):
        def reached():
            assert self.field("JobState") not in ("FAILED", "CANCELLED") or condition(), self.output
            return condition()

        wait_until(reached, 300, what)

    def wait_for_steps(self, count):
        step = len(self.metrics) + count
        self.wait_for(lambda: len(self.metrics) >= step, f"step {step}")

    def finish(self, state="COMPLETED", code=0):
        self.wait_for(lambda: self.field("JobState") == state, state)
        assert code is None or self.field("ExitCode") == f"{code}:0", self.output
        assert not list(self._log.parent.glob(f".offbeat-{self.id}.*"))
        return self

    def role(self, name):
        return writer_of(self.dir / f"logs/{name}.log", alive())


def test_two_nodes_train_and_a_job_survives_a_signal_and_a_preemption(
    tmp_path, model_dir, tasks_file
):
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY"), "http://127.0.0.1:9")
    overrides = [*tiny_job(model_dir, tasks_file), "train.steps=60", "launcher.interface=lo"]
    job = Job(tmp_path, ["--nodes=2", "--cpus-per-task=8"], overrides, proxies)
    job.wait_for_steps(3)
    learner, engine = job.role("learner-0").environ(), job.role("engine-0").environ()
    assert (learner["SLURMD_NODENAME"], engine["SLURMD_NODENAME"]) == ("n1", "n2")
    assert engine["TRITON_CACHE_DIR"].startswith(os.environ["TMPDIR"])
    assert engine["HOME"] == os.environ["HOME"]
    token = engine["RAY_AUTH_TOKEN"]
    assert not any(token in " ".join(process.info["cmdline"]) for process in alive())
    for folder in (tmp_path, Path(os.environ["TMPDIR"])):  # Ray's logs are in the second
        assert_holds_no(token, folder)

    slurm("scancel", "--batch", "--signal=USR1", job.id)  # as Slurm does before the time limit
    job.wait_for(lambda: job.field("Restarts") == "1", "a requeue")
    assert job.checkpoints == [len(job.metrics)]
    job.wait_for_steps(3)
    urgent = ["--partition=urgent", "--nodes=2", "--cpus-per-task=8", "--output=/dev/null"]
    slurm("sbatch", *urgent, "--wrap=true")
    job.wait_for(lambda: job.field("JobState") == "PENDING", "the preemption")
    assert len(job.checkpoints) == 2 and job.checkpoints[-1] == len(job.metrics), job.output
    job.finish().assert_whole(60, max_lag=1)
    assert job.field("Restarts") == "2" and job.output.count("resume  from") == 2


def test_each_node_of_a_heterogeneous_job_runs_one_task(tmp_path):
    """A script stands in for Python, and prints what offbeat would read of its place."""
    (python := tmp_path / "bin/python3").parent.mkdir()
    python.write_text('#!/bin/sh\necho "task $SLURMD_NODENAME $SLURM_PROCID $SLURM_NNODES"\n')
    python.chmod(0o755)
    for first, second, more in ((1, 2, ["--exclusive"]), (2, 1, [])):
        parts = [["--partition=wide", f"--nodes={count}", *more] for count in (first, second)]
        job = Job(tmp_path, [*parts[0], ":", *parts[1]], [], {"OFFBEAT_VENV": str(tmp_path)})
        tasks = re.findall(r"task (\w+) (\d) (\d)", job.finish().output)
        assert [*map(sorted, zip(*tasks, strict=True))] == [["n1", "n2", "n3"], [*"012"], [*"333"]]


def test_how_jobs_end(tmp_path, model_dir, tasks_file):
    """These share the nodes."""
    base = [*tiny_job(model_dir, tasks_file), "train.steps=100000"]
    typo = Job(tmp_path, ["--nodes=2"], [*base, "train.rl=1"]).finish("FAILED", 2)
    assert typo.output.count("error: train.rl is not a config key") == 1
    too_large = Job(tmp_path, ["--nodes=2"], [*base, "parallel.dp=8"])
    cancelled = Job(tmp_path, ["--nodes=1"], base)
    assert re.search(r"needs 2.5 CPUs.* has free 2\.", too_large.finish("FAILED", 2).output)

    cancelled.wait_for_steps(2)
    slurm("scancel", cancelled.id)
    cancelled.finish("CANCELLED", code=None)
    assert cancelled.checkpoints == [len(cancelled.metrics)] and cancelled.field("Restarts") == "0"

    idle = Job(tmp_path, ["--nodes=1"], base)
    for restarts in ("0", "1"):
        idle.wait_for(lambda n=restarts: idle.field("Restarts") == n, "a requeue")
        idle.wait_for(
            lambda: (idle.dir / ".lock").exists() and idle.field("JobState") == "RUNNING", "a start"
        )
        slurm("scancel", "--batch", "--signal=USR1", idle.id)
    assert "2 times in a row without saving" in idle.finish("FAILED", 1).output


def test_a_check_across_two_nodes(tmp_path, model_dir, tasks_file):
    check = ["check", "--cluster", *tiny_job(model_dir, tasks_file), "parallel.dp=2"]
    output = Job(tmp_path, ["--nodes=2", "--cpus-per-task=8"], check).finish().output
    assert "all-reduces are right" in output and "weights and optimizer back" in output
    assert not [*tmp_path.glob("runs/*")]


def test_a_sweep_through_submitit(tmp_path, model_dir, tasks_file):
    sweep = ("-m", "hydra/launcher=submitit_slurm", "hydra.launcher.array_parallelism=2", "--json")
    trials = ("train.lr=0,1e-2", "train.seed=0,1", "train.steps=20")
    first = Folder(tmp_path / "run/train.lr=0,train.seed=0")
    with Run(tmp_path, model_dir, tasks_file, *sweep, *trials) as run:
        wait_until(lambda: first.metrics or run.process.poll() is not None, 200, "the first trial")
        # By its own number: given an array's id, scancel signals again while siblings wait.
        job = re.search(r"_0 (\d+)", slurm("squeue", "--noheader", "--format=%i %A"))[1]
        slurm("scancel", "--signal=USR2", job)  # submitit's warning of the time limit
        run.finish(timeout_s=500)
    outcome = json.loads(run.output.splitlines()[-1])
    for trial in outcome["trials"]:
        Folder(Path(trial["run_dir"])).assert_whole(20, max_lag=1)
    assert [s["overrides"]["train.lr"] for s in outcome["settings"] if s["finished"] == 2] == [
        "0.01",
        "0",
    ]
    assert "resume  from" in (first.dir / "logs/controller.log").read_text()


def test_an_sglang_engine_across_two_nodes(tmp_path, model_dir, tasks_file, cold_sglang_python):
    engine = [
        "engine=sglang",
        f"engine.python={cold_sglang_python}",
        "engine.tp=2",
        "engine.nodes=2",
    ]
    overrides = [*tiny_job(model_dir, tasks_file), *engine, "staleness.max_lag=0"]
    cold = {"PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2]}  # no role is forked
    job = Job(tmp_path, ["--nodes=1", ":", "--nodes=1"], overrides, cold).finish()  # heterogeneous
    assert "engines on 2" in job.output
    assert all(line["mismatch/kl"] < 1e-9 < line["grad_norm"] for line in job.metrics)


def test_a_users_ray_cluster_that_loses_a_node(tmp_path, model_dir, tasks_file, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token-of-the-tests")
    with ray_node.running("127.0.0.2", Machine(0, 2)) as head, contextlib.ExitStack() as second:
        second.enter_context(ray_node.running("127.0.0.3", Machine(0, 2), head.head))
        job = (
            "launcher=ray",
            f"launcher.address={head.head}",
            "train.steps=30",
            "checkpoint.every=2",
        )
        stranger = Run(tmp_path, model_dir, tasks_file, *job, env={"RAY_AUTH_TOKEN": "guess"})
        assert "Can't join the Ray cluster" in stranger.finish(code=2).output
        with Run(tmp_path, model_dir, tasks_file, *job) as run:
            run.wait_for_step(4)
            assert "127.0.0.3" in writer_of(run.dir / "logs/engine-0.log", alive()).cmdline()
            second.close()
            run.finish()
        assert "Restart 1" in run.output
        run.assert_whole(30, max_lag=1)


def test_each_process_sees_its_own_gpus(tmp_path, model_dir, tasks_file, monkeypatch):
    """Ray is told of GPUs that aren't there, and a stand-in for each role prints what it sees."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token-of-the-tests")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'offbeat.launch.roles' in ' '.join(sys.orig_argv):\n"
        "    print(f\"sees [{os.environ['CUDA_VISIBLE_DEVICES']}]\", flush=True); time.sleep(600)"
    )
    with ray_node.running("127.0.0.2", Machine(4, 2)) as head:
        job = ("launcher=ray", f"launcher.address={head.head}", "parallel.tp=2")
        greedy = Run(tmp_path, model_dir, tasks_file, *job, "engine.count=3").finish(code=2)
        assert re.search(r"needs 5 GPUs .* has free 4", greedy.output)
        with Run(tmp_path, model_dir, tasks_file, *job, env={"PYTHONPATH": str(tmp_path)}) as run:

            def seen():
                logs = {log.stem: log.read_text() for log in run.dir.glob("logs/*-*.log")}
                found = {name: text.split()[1] for name, text in logs.items() if text}
                return len(found) == 5 and found

            assert wait_until(seen, 120, "every role") == {
                "learner-0": "[4,5]",
                "learner-1": "[4,5]",
                "engine-0": "[6]",
                "engine-1": "[7]",
                "actor-0": "[]",
            }
            run.process.terminate()
            run.finish(code=75)


def test_a_ray_of_its_own_with_a_deep_scratch_path(tmp_path, model_dir, tasks_file):
    deep = tmp_path / ("scratch" * 15)
    deep.mkdir()
    run = Run(tmp_path, model_dir, tasks_file, "launcher=ray", env={"TMPDIR": str(deep)}).finish()
    run.assert_whole(3, max_lag=1)
    with socket.create_server(("127.0.0.2", 0)) as closed:
        address = f"127.0.0.2:{closed.getsockname()[1]}"
    job = ("launcher=ray", f"launcher.address={address}")
    assert (
        "No Ray cluster answers"
        in Run(tmp_path / "b", model_dir, tasks_file, *job).finish(2).output
    )


def test_a_full_disk_leaves_the_last_checkpoint_usable(tmp_path, model_dir, tasks_file):
    disk = tmp_path / "disk"
    disk.mkdir()
    slurm("mount", "-t", "tmpfs", "-o", "size=1700k", "tmpfs", disk)  # room for two checkpoints
    try:
        job = (f"run.dir={disk}/run", "train.steps=8", "checkpoint.every=2")
        output = Run(tmp_path, model_dir, tasks_file, *job).finish(code=1).output
        run = Folder(disk / "run")
        assert run.checkpoints == [2, 4] and len(list(run.dir.glob("checkpoints/*"))) == 2
        assert "No space left on device" in output and "step-000004, which is whole" in output
        assert "Traceback" not in output and "Restart" not in output
        assert main(["export", str(run.dir), "--out", str(tmp_path / "exported")]) == 0
        assert change(tmp_path / "exported", model_dir).any()
        slurm("mount", "-o", "remount,size=8m", disk)
        Run(tmp_path, model_dir, tasks_file, *job).finish()
        run.assert_whole(8, max_lag=1)
    finally:
        slurm("umount", disk)


def test_a_job_serves_the_tinker_api_from_two_nodes(tmp_path, model_dir):
    import tinker

    settings = ["serve", f"model.path={model_dir}", "serve.port=0", "launcher.interface=lo"]
    job = Job(tmp_path, ["--nodes=2", "--cpus-per-task=8"], settings, {"TINKER_API_KEY": ""})
    job.wait_for(lambda: "TINKER_API_KEY=" in job.output, "the server")
    url, key = re.search(r"TINKER_BASE_URL=(\S+) TINKER_API_KEY=(\S+)", job.output).groups()
    with tinker.ServiceClient(base_url=url, api_key=key) as service:
        trainer = service.create_lora_training_client(str(model_dir), 4).result()
        sampler = trainer.save_weights_and_get_sampling_client().result()
        assert sampler.compute_logprobs(tinker.ModelInput.from_ints([1, 2])).result()[1] < 0
    slurm("scancel", "--signal=USR1", "--batch", job.id)
    job.finish()
