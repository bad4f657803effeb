"""Start a run's processes by forking servers that have done their imports, which take most of a
tiny run's time. The roles, their code and their sockets are the real ones.

A client stands where the process would. Killing it kills the run, but the roles are not its
children, so a test that looks at processes must start them for real.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys

ROLES = {f"offbeat.launch.roles.{role}": role for role in ("learner", "engine", "actor")}
KINDS = {"offbeat": "actor", **ROLES}  # the controller's imports are an actor's, and some more


def command(folder, module):
    return [sys.executable, "-S", "-E", "-P", __file__, "call", str(folder), module]


@contextlib.contextmanager
def servers():
    """Gives the command that stands for `python -m offbeat`."""
    from offbeat.runtime import child_process

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(child_process.short_temporary_folder())
        for kind in set(KINDS.values()):
            with socket.create_server(f"{folder}/{kind}", family=socket.AF_UNIX) as listener:
                serve = [sys.executable, "-P", __file__, "serve", str(folder), kind]
                fd = fcntl.fcntl(listener, fcntl.F_DUPFD, 10)  # the lifeline takes a low one
                env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
                stack.enter_context(
                    child_process.running([*serve, str(fd)], pass_fds=[fd], env=env)
                )
                os.close(fd)
        yield command(folder, "offbeat")


def call(folder, module, *arguments):
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(f"{folder}/{KINDS[module]}")
    socket.send_fds(channel, [b"."], [0, 1, 2])
    channel.sendall(json.dumps([module, arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    replies = channel.makefile()
    pid = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: os.kill(pid, number))
    os._exit(int(replies.readline() or 1) % 256)


def preload(folder, kind):
    from offbeat.runtime import child_process, cpu_tuning, process_setup

    cold = child_process.python_module
    child_process.python_module = lambda name: (
        command(folder, name) if name in KINDS else cold(name)
    )
    process_setup.prepare_process()
    cpu_tuning.before_torch()
    with process_setup.long_lived():
        if kind == "actor":
            import offbeat.cli
            import offbeat.launch.controller

            process_setup.import_tokenizers_only()
        elif kind == "engine":
            from transformers import LlamaForCausalLM  # noqa: F401

            import offbeat.rollout.engines.embedded.server
            import offbeat.runtime.rpc
        else:
            import warnings

            import offbeat.launch.roles.actor

            with process_setup.hidden("transformers"), warnings.catch_warnings(action="ignore"):
                from offbeat.trainer.megatron import cpu

                cpu.install()
                import offbeat.trainer.update  # noqa: F401


def serve(folder, kind, fd):
    preload(folder, kind)
    listener = socket.socket(fileno=int(fd))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        channel, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return keep(channel)
        channel.close()


def keep(channel):
    """Run the module in a child. Report its end, and end it if the client goes."""
    _, streams, _, _ = socket.recv_fds(channel, 1, 3)
    request = json.loads(channel.makefile().readline())
    os.setsid()
    if not (pid := os.fork()):
        channel.close()
        return become(streams, *request)
    with contextlib.suppress(OSError):
        channel.sendall(b"%d\n" % pid)
        while not select.select([channel], [], [], 0.02)[0]:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
                break
    os.killpg(0, signal.SIGKILL)


def become(streams, module, arguments, env, cwd):
    import itertools
    import runpy
    import secrets

    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    os.chdir(cwd)
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if client := sys.modules.get("offbeat.rollout.engines.client"):  # each process has its own
        client._REQUEST_IDS = map("{:032x}".format, itertools.count(secrets.randbits(127)))
    sys.argv = [module, *arguments]
    sys.modules.pop(module if module in ROLES else "", None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    {"call": call, "serve": serve}[sys.argv[1]](*sys.argv[2:])
