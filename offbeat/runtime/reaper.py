"""Run a command, and when it ends, kill every process that it left behind. Linux only.

Usage: python -IS reaper.py COMMAND...
Linux makes this process the parent of the command's orphans, so it finds even a daemon with a
session of its own. It exits as the command did. It is a script with few imports, to start quickly.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

# In the environment of a process that tidies up after its parent's death, and then ends by itself.
SPARED = "OFFBEAT_TIDIES_UP"
NAME = "offbeat-reaper"

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 4, 15, 36
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PATIENCE_S = 2  # a killed process may be stuck in a driver


def main(command: list[str]) -> None:
    prctl, awaited = ctypes.CDLL(None).prctl, {signal.SIGCHLD, *_PASSED_ON}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(_PR_SET_NAME, NAME.encode(), 0, 0, 0)
    if not (child := os.fork()):
        os.setsid()
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)
        os.execv(command[0], command)
    for fd in map(int, os.listdir("/proc/self/fd")):  # or the command's peers would miss its close
        if fd != 2:
            with contextlib.suppress(OSError):
                os.close(fd)

    while (code := _reap().get(child)) is None:
        received = signal.sigwaitinfo(awaited)
        # Slurm signals every process of a job, so the command has had those already.
        if received.si_signo in _PASSED_ON and received.si_pid == os.getppid():
            os.kill(child, received.si_signo)
    deadline = time.monotonic() + _PATIENCE_S
    while (left := _descendants()) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    _reap()

    if code < 0:
        prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # the command's core file is the one to keep
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code)


def _reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by pid."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _descendants() -> list[int]:
    """The pids of our living descendants, apart from the spared ones and their own."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := _read(pid, "stat").rpartition(b")")[2].split():
            state, parent, threads = fields[0], int(fields[1]), int(fields[17])
            if state != b"Z" or threads > 1:
                children.setdefault(parent, []).append(pid)
    found, mark = [os.getpid()], f"{SPARED}=1".encode()
    for pid in found:
        found += [c for c in children.pop(pid, []) if mark not in _read(c, "environ").split(b"\0")]
    return found[1:]


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


if __name__ == "__main__":
    main(sys.argv[1:])
