"""A run leaves no process and no endless log behind."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from offbeat.configs.schema import Config
from offbeat.rollout.workers.protocol import WorkerSetup, frame
from offbeat.runtime import child_process, log_file
from offbeat.runtime.host import Host
from tests.rollout.rewards.test_rewards import call, score_all
from tests.support.running import assert_all_end, wait_until

# A daemon: it has its own session and no environment, and its parent has ended.
DAEMON = "setsid env -i /bin/sh -c 'sleep 60 >/dev/null & echo $!'"


@pytest.mark.parametrize("ending", ["closed", "child dies", "parent killed"])
def test_a_daemon_ends_with_the_child_that_started_it(ending):
    program = (
        "import sys; from offbeat.runtime.child_process import running\n"
        f"with running(['/bin/sh', '-c', {f'{DAEMON}; echo $$; sleep 60'!r}]): input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        daemon, child = (psutil.Process(int(parent.stdout.readline())) for _ in range(2))
        if ending == "closed":
            os.write(parent.stdin.fileno(), b"\n")
        else:
            (child if ending == "child dies" else parent).kill()
        assert_all_end([daemon, child])
        parent.kill()


def test_only_the_children_that_a_block_started_end_with_it():
    with child_process.running(["sleep", "60"]) as older:
        with child_process.ending_new_children():
            child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        assert (child.wait(30), older.poll()) == (-signal.SIGKILL, None)


def test_a_child_gets_our_signals_and_its_ending_is_ours():
    with child_process.running(["sleep", "60"]) as process:
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == -signal.SIGUSR1


def test_a_killed_childs_temporary_folder_is_still_removed():
    program = (
        "import time; from offbeat.runtime import child_process\n"
        "with child_process.short_temporary_folder() as f: print(f, flush=True); time.sleep(60)"
    )
    with child_process.running([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        folder = process.stdout.readline().strip()
    wait_until(lambda: not os.access(folder, os.F_OK), 30, "the folder's removal")


def test_a_workers_death_is_seen_though_it_forked(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, time\n"
        "def f(completion, task):\n"
        "    if completion == 'fine': return 1\n"
        "    if not os.fork(): os.setsid(); time.sleep(60)\n"
        "    os._exit(3)\n"
    )
    failure = score_all(f"{tmp_path}/r.py:f", [call("")], reward_timeout_s=30)[0].failure
    assert "exited with code 3" in failure


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("last_bytes", [b"", b"\0\0\0\0\0\0\0\x09torn"])
def test_a_worker_whose_channel_closes_ends_quietly(tmp_path, kind, last_bytes):
    (tmp_path / "r.py").write_text(f"{kind} f(completion, task): return 1")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(frame(WorkerSetup(f"{tmp_path}/r.py:f", Config(), None)) + last_bytes)
        ours.shutdown(socket.SHUT_WR if last_bytes else socket.SHUT_RDWR)
        command = child_process.python_module("offbeat.rollout.rewards.worker")
        done = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_log_has_a_cap_and_keeps_its_end(tmp_path):
    program = "for _ in range(20): print('x' * 2_000_000)\nraise ValueError('the cause')"

    async def run():
        host = Host("127.0.0.1", None, [])
        pid = await host.spawn([sys.executable, "-c", program], {}, str(tmp_path / "a.log"))
        assert await host.wait(pid) == 1
        assert (tmp_path / "a.log").read_text().endswith("ValueError: the cause\n")
        await host.aclose()

    asyncio.run(run())
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.keys() == {"a.log", "a.log.1"} and max(sizes.values()) <= log_file.MAX_BYTES
