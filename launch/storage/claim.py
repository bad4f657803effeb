"""Claim a run folder, so that only one command at a time writes to it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from offbeat.configs.errors import ConfigError
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime import lock
from offbeat.runtime.files import writing

_CHANGED_IN_PLACE = (
    *("metrics.jsonl", "eval.jsonl", "engines.txt"),
    *("episodes.jsonl", "transcripts.txt", "feedback.jsonl", "stage.txt"),
)


@contextlib.contextmanager
def claimed(folder: RunFolder, say: Callable[[str], None]) -> Iterator[None]:
    is_new = not folder.path.exists()
    with contextlib.ExitStack() as stack:
        if is_new:
            stack.callback(_remove_if_empty, folder.path)
        try:
            stack.enter_context(lock.hold(folder.lock, say))
        except OSError as error:
            raise ConfigError(f"Can't write run.dir={folder.path}: {error.strerror}.") from None
        _unshare(folder)
        yield


def _unshare(folder: RunFolder) -> None:
    """Give a copy that `cp -al` made its own version of each file that is changed in place."""
    paths = [*(folder.path / name for name in _CHANGED_IN_PLACE), *folder.logs.glob("*")]
    paths += folder.path.glob("rounds/*/proposed-*.jsonl")
    for path in paths:
        if path.is_file() and path.stat().st_nlink > 1:
            with writing(path):
                shutil.copy2(path, draft := path.with_name(f".{path.name}.own"))
                draft.replace(path)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
