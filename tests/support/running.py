"""Run the real command, and read what it wrote."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from pathlib import Path

import psutil

from offbeat.runtime import reaper
from tests.support import warm

ROOT = Path(__file__).parents[2]
REWARDS = ROOT / "tests/support/rewards.py"
OFFBEAT = [sys.executable, "-m", "offbeat"]


def torchrun(processes):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]


def warm_torchrun(processes, *flags):
    """A `launcher` for a Run, with torchrun itself and its ranks forked."""
    own = torchrun(processes)[3:]
    return [*warm.command(warm.TORCHRUN), *own, *flags, "--no-python", *warm.command()]


def descendants_of(process):
    """With the forks that stand behind any clients among them."""
    found = warm.forked(process).children(recursive=True)
    for client in [*found]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (fork := warm.forked(client)) is not client:
                found += [fork, *descendants_of(fork)]
    return found


def share_one_gloo_thread():
    """Give all of this process's gloo groups one device. Call it before the first is made.

    Each would have a thread of its own that polls, and with hundreds those take most of the CPU.
    """
    from torch.distributed import ProcessGroupGloo as Gloo

    init, device = Gloo.__init__, functools.cache(lambda: Gloo.create_device("127.0.0.1"))

    def init_on_the_device(group, store, rank, size, options=None, timeout=None):
        if options is None:
            options = Gloo._Options()
            options._devices, options._timeout, options._threads = [device()], timeout, 2
        init(group, store, rank, size, options)

    Gloo.__init__ = init_on_the_device


def let_gloo_wait():
    """gloo's thread spins while a message waits for its receiver.

    With more ranks than cores, that starves the rank which the message waits for.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


def wait_until(condition, timeout_s, what):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.05)
    return value


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def read_lines(path):
    """The whole lines that are there, since the run may be live."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def tiny_job(model, tasks):
    return [
        f"model.path={model}",
        f"data.train={tasks}",
        f"reward={REWARDS}:letters",
        "train.steps=3",
        "train.prompts_per_step=4",
        "train.lr=3e-3",
        "rollout.samples_per_prompt=4",
        "rollout.max_new_tokens=12",
    ]


GUARDS = ("sh", reaper.NAME)


class Folder:
    """What a run wrote."""

    def __init__(self, path):
        self.dir = path

    @property
    def metrics(self):
        return read_lines(self.dir / "metrics.jsonl")

    @property
    def evals(self):
        return read_lines(self.dir / "eval.jsonl")

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.dir.glob("checkpoints/step-*"))

    def spans(self, lane, name):
        """From the trace."""
        events = json.loads((self.dir / "trace.json").read_text())
        lanes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        return [e for e in events if lanes[e["pid"]] == lane and e["name"] == name]

    def episodes(self, step):
        return read_lines(self.dir / f"episodes/step-{step:06}.jsonl")

    def assert_whole(self, steps, max_lag, tasks=64, prompts=4, samples=4):
        """Each step once, the lag bound held, and every task trained once in each epoch."""
        assert [line["step"] for line in self.metrics] == [*range(1, steps + 1)]
        trained = [(s, episode) for s in range(1, steps + 1) for episode in self.episodes(s)]
        assert {lag for step, e in trained for lag in lags(e, step)} <= set(range(max_lag + 1))
        counts = Counter((episode["group_id"], episode["task_id"]) for _, episode in trained)
        assert set(counts.values()) == {samples}
        order = sorted(counts)
        assert [group_id for group_id, _ in order] == [*range(steps * prompts)]
        for start in range(0, len(order), tasks):
            epoch = [task_id for _, task_id in order[start : start + tasks]]
            assert len(set(epoch)) == len(epoch)
        assert any((self.dir / f"model/{kind}config.json").exists() for kind in ("", "adapter_"))


class Run(Folder):
    """A tiny job. Leaving the `with` block kills it, if it is still there."""

    def __init__(self, folder, model, tasks, *overrides, launcher=OFFBEAT, env=None):
        self.dir = folder / "run"
        self._log = folder / "output.txt"
        folder.mkdir(parents=True, exist_ok=True)
        settings = [*tiny_job(model, tasks), f"run.dir={self.dir}"]
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*launcher, "train", *settings, *overrides],
                cwd=folder,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                # A shell's background job ignores Ctrl-C, and so would its children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            self.process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, code=0, timeout_s=300):
        with self:
            assert self.process.wait(timeout_s) == code, self.output
        return self

    def wait_for_step(self, step):
        def reached():
            assert self.process.poll() is None, self.output
            path = self.dir / "metrics.jsonl"
            return path.exists() and path.read_text().count("\n") >= step

        wait_until(reached, 300, f"step {step}")

    def wait_for_output(self, text, times=1):
        def is_there():
            assert self.process.poll() is None, self.output
            return self.output.count(text) >= times

        wait_until(is_there, 300, repr(text))

    def descendants(self):
        return descendants_of(self.process)

    def find(self, word):
        """The process with this word in its command line, not those that guard it."""
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()) and process.name() not in GUARDS:
                    return warm.forked(process)
        raise LookupError(word)

    def role(self, name):
        """The process that writes this role's log."""
        return writer_of(self.dir / f"logs/{name}.log", self.descendants())


def writer_of(log, processes):
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if process.cmdline()[-2:] == ["offbeat.runtime.log_file", str(log)]:  # under torchrun
                return process.parent()
            if process.name() != reaper.NAME:
                continue
            own, parents = (p.environ().get("OFFBEAT_LOG") for p in (process, process.parent()))
            if own == str(log) != parents:  # a worker's has inherited it
                return warm.forked(next(p for p in process.children() if os.getsid(p.pid) == p.pid))
    raise LookupError(log)


def assert_all_end(processes, timeout_s=10):
    wait_until(lambda: not any(map(is_running, processes)), timeout_s, f"the end of {processes}")


@contextlib.contextmanager
def paused_in(run, phase, delay_s=0.0):
    """Hold the controller still, at a moment when its log says that it is in this phase."""

    def is_in_phase():
        assert run.process.poll() is None, run.output
        with (run.dir / "logs/controller.log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
            text = log.read().decode(errors="replace")
        end = "saved step" if phase == "save" else f"ended {phase}"  # with its background write
        return text.rfind(f"phase {phase}") > text.rfind(end)

    controller = warm.forked(run.process)
    while True:
        while not is_in_phase():
            time.sleep(0.002)
        time.sleep(delay_s)
        controller.suspend()
        try:
            if is_in_phase():
                yield
                return
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):  # the block may have killed it
                controller.resume()
        delay_s /= 2


def status_without_token(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(url, b"{}", timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


def assert_holds_no(secret, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files and not [path for path in files if secret.encode() in path.read_bytes()]


def lags(episode, step):
    sequences = episode["sequences"]
    pairs = (pair for s in sequences for pair in zip(s["versions"], s["loss_mask"], strict=True))
    return [step - 1 - version for version, trained in pairs if trained]


def lengthen(run, steps):
    """Make a finished run look so long, by repeating its steps."""
    lines, files = run.metrics, sorted((run.dir / "episodes").glob("step-??????.jsonl"))
    longer = (lines[index % len(lines)] | {"step": index + 1} for index in range(steps))
    (run.dir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in longer))
    for index in range(len(files), steps):
        os.link(files[index % len(files)], run.dir / f"episodes/step-{index + 1:06}.jsonl")
    return run
