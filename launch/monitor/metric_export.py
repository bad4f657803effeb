"""Export metrics to `log.sinks`, each from a process whose crash or hang can't harm the run."""

import contextlib
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

from offbeat.configs.extras import require
from offbeat.configs.schema import Config
from offbeat.configs.sections.log import LogConfig
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime import child_process, log_file
from offbeat.runtime.files import read_lines

END_FILE = "end"  # asks them to send what is left
_FLUSH_S, _IN_A_HURRY_S = 60, 5


def check_sinks(config: LogConfig) -> None:
    for kind in config.sinks:
        require("mlflow-skinny" if kind == "mlflow" else kind, f"log.sinks=[{kind}]", kind)


@contextlib.contextmanager
def exporting_metrics(
    config: Config, folder: RunFolder, say: Callable[[str], None]
) -> Iterator[None]:
    """Keep the sinks running during the block. They read the folder, so rewind it first."""
    with contextlib.ExitStack() as stack:
        waiters = []
        try:
            for kind in dict.fromkeys(config.log.sinks):
                waiters.append(_start(kind, folder, say, stack))
        except OSError as error:
            say(f"warning log.sinks can't start, and the run goes on without: {error}")
        patience_s = _IN_A_HURRY_S
        try:
            yield
            patience_s = _FLUSH_S
        finally:
            if waiters:
                with contextlib.suppress(OSError):
                    (folder.sinks / END_FILE).touch()
            deadline = time.monotonic() + min(patience_s, config.run.stall_timeout_s)
            for waiter in waiters:
                waiter.join(max(0, deadline - time.monotonic()))


def _start(
    kind: str, folder: RunFolder, say: Callable[[str], None], stack: contextlib.ExitStack
) -> threading.Thread:
    """Start one sink, and give a thread that ends with its process."""
    folder.sinks.mkdir(exist_ok=True)
    (folder.sinks / END_FILE).unlink(missing_ok=True)
    kept = [str(sum(1 for _ in read_lines(path))) for path in (folder.metrics, folder.evals)]
    command = child_process.python_module("offbeat.launch.monitor.sinks")
    command += [kind, str(folder.path), *kept]

    def wait() -> None:
        code = process.wait()
        copier.join(log_file.DRAIN_S)
        if code:
            ending = "did not finish" if code == -signal.SIGKILL else "has failed"
            say(
                f"warning The {kind} sink {ending}, and the run goes on without it. "
                f"Its log is {folder.log(kind)}."
            )

    waiter = threading.Thread(target=wait, daemon=True)
    stack.callback(lambda: waiter.join() if waiter.is_alive() else None)
    with log_file.pipe_into(folder.log(kind)) as (log, copier):
        process = stack.enter_context(
            child_process.running(command, stdout=log, stderr=subprocess.STDOUT)
        )
    waiter.start()
    return waiter
