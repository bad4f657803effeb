"""Nothing hangs and nothing is left behind. Time limits here are the promised ones."""

import signal

import psutil
import pytest

from tests.running import OFFBEAT, REWARDS, Run, assert_all_end, torchrun

ENDLESS = "train.steps=100000"
UNDER_TORCHRUN = [*torchrun(2), "-m", "offbeat"]


def assert_run_ends_naming(run, victim, name, sent=signal.SIGKILL):
    everyone = run.descendants()
    victim.send_signal(sent)
    assert run.process.wait(30) not in (0, None)
    assert name in run.output.rpartition("\nstep ")[2], run.output
    assert_all_end(everyone)


@pytest.mark.parametrize(
    ("word", "name", "settings"),
    [
        ("learner-1", "error: learner-1 on", ["parallel.pp=2"]),
        ("roles.engine", "error: engine-0 on", []),
        ("actor-0", "error: actor-0 on", []),
    ],
)
def test_a_killed_role_is_named(tmp_path, model_dir, tasks_file, word, name, settings):
    with Run(tmp_path, model_dir, tasks_file, ENDLESS, *settings) as run:
        run.wait_for_step(2)
        assert_run_ends_naming(run, run.find(word), name)
        assert "was killed by SIGKILL" in run.output


def test_a_frozen_role_is_named(tmp_path, model_dir, tasks_file):
    with Run(tmp_path, model_dir, tasks_file, ENDLESS, "run.stall_timeout_s=8") as run:
        run.wait_for_step(2)
        assert_run_ends_naming(run, run.find("learner-0"), "error: learner-0 on", signal.SIGSTOP)
        assert "has not answered" in run.output


def test_a_killed_reward_worker_is_replaced_and_ctrl_c_ends_all(tmp_path, model_dir, tasks_file):
    with Run(tmp_path, model_dir, tasks_file, ENDLESS) as run:
        run.wait_for_step(2)
        listening = [c for p in [run.process, *run.descendants()] for c in p.net_connections()]
        addresses = {c.laddr.ip for c in listening if c.status == psutil.CONN_LISTEN}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        run.find("rewards.worker").kill()
        run.wait_for_step(len(run.metrics) + 5)
        everyone = run.descendants()
        run.process.send_signal(signal.SIGINT)
        run.finish(code=130, timeout_s=10)
        assert_all_end(everyone)
        assert not any(line["episodes/failed"] for line in run.metrics)
        assert "Traceback" not in run.output


@pytest.mark.parametrize("launcher", [OFFBEAT, UNDER_TORCHRUN], ids=["local", "torchrun"])
def test_no_child_outlives_sigkill(tmp_path, model_dir, tasks_file, launcher):
    with Run(tmp_path, model_dir, tasks_file, ENDLESS, launcher=launcher) as run:
        run.wait_for_step(2)
        everyone = run.descendants()
        run.find("roles.engine").suspend()  # not even one that can't act
        run.process.kill()
        assert_all_end(everyone)


def test_a_killed_controller_is_named_under_torchrun(tmp_path, model_dir, tasks_file):
    with Run(tmp_path, model_dir, tasks_file, ENDLESS, launcher=UNDER_TORCHRUN) as run:
        run.wait_for_step(2)
        assert_run_ends_naming(run, run.find("actor-0").parent(), "error: controller on")


def test_a_high_failure_rate_stops_the_run_with_the_traceback(tmp_path, model_dir, tasks_file):
    run = Run(tmp_path, model_dir, tasks_file, f"reward={REWARDS}:broken", ENDLESS).finish(code=1)
    error = run.output.partition("error: ")[2]
    assert "rollout.max_failure_rate" in error
    assert "tasks.jsonl, line" in error and "KeyError: 'no such column'" in error
    assert not (run.dir / "model").exists()


@pytest.mark.sglang
@pytest.mark.parametrize("word", ["sglang::scheduler", "sglang::detokenizer"])
def test_a_killed_part_of_sglang_is_named(tmp_path, model_dir, tasks_file, sglang_python, word):
    settings = (ENDLESS, "engine=sglang", f"engine.python={sglang_python}")
    with Run(tmp_path, model_dir, tasks_file, *settings) as run:
        run.wait_for_step(2)
        assert_run_ends_naming(run, run.find(word), "engine-0")
