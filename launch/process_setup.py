"""Settings for a whole process. Entry points call these, and library code never does."""

import contextlib
import ctypes
import logging
import os
import resource
import sys

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


def prepare_process() -> None:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    # Each episode in flight holds a connection.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT)
    logging.getLogger("offbeat").setLevel(logging.INFO)


def import_tokenizers_only() -> None:
    """Import transformers as if torch were absent. That saves seconds, and 300 MB a process."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import AutoTokenizer  # noqa: F401
    finally:
        del sys.modules["torch"]


def share_cores() -> None:
    """Let idle threads sleep soon, so that the learner and the engines use each other's cores.

    Call this before torch is imported.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    _mallopt(_M_ARENA_MAX, 1)  # the arenas of further threads can't hold large blocks


def compute_on_cpu(threads: int) -> None:
    """Call this on the thread that will compute on CPU tensors."""
    import torch

    torch.set_num_threads(threads)
    # Keep freed memory. By default each large tensor is mapped afresh, and paged in again.
    _mallopt(_M_MMAP_MAX, 0)
    _mallopt(_M_TRIM_THRESHOLD, -1)


def _mallopt(option: int, value: int) -> None:
    with contextlib.suppress(OSError):  # only glibc has it
        ctypes.CDLL("libc.so.6").mallopt(option, value)
