"""Copy the user's code into the run, so that later edits don't reach it."""

import shutil
from pathlib import Path

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch.launchers.slurm_job import this_job
from offbeat.launch.storage import checkpoints
from offbeat.launch.storage.run_folder import RunFolder, writing
from offbeat.rollout.rewards.builtin import BUILTIN_REWARDS
from offbeat.rollout.rewards.spec import split_reward
from offbeat.rollout.user_code import source_files

MAX_FILES = 5000
_SUBMITTED = ".submitted"  # names the file that was copied, and the Slurm job once that has started


def _original(config: Config) -> Path | None:
    is_ours = config.reward in BUILTIN_REWARDS or config.data.replay
    return None if is_ours else split_reward(config.reward)[0]


def _with_job(original: Path) -> bytes:
    job, _ = this_job() or ("", 0)
    return bytes(original) + f"\n{job}".encode()


def is_fixed(folder: RunFolder, config: Config, is_submitting: bool = False) -> bool:
    """Whether the run has a copy that it must keep to. A new submission replaces an older one."""
    original, marker = _original(config), folder.code / _SUBMITTED
    if not original or not (folder.code / original.name).exists():
        return False
    ours = (bytes(original), _with_job(original))
    was_submitted = marker.exists() and marker.read_bytes() in ours
    return (was_submitted and not is_submitting) or checkpoints.latest(folder) is not None


def submit(folder: RunFolder, config: Config) -> bool:
    """Take the copy now, for a job that starts later. Says whether it took one."""
    original = _original(config)
    if not original or checkpoints.latest(folder) or folder.result.exists() or folder.lock.exists():
        return False
    folder.create()
    _copy(original, folder)
    (folder.code / _SUBMITTED).write_bytes(bytes(original))
    return True


def settle(folder: RunFolder, config: Config) -> list[Path]:
    """As a run starts. Gives the user's files that differ from the copies which it will use."""
    original = _original(config)
    if original is None:
        return []
    if not is_fixed(folder, config):
        _copy(original, folder)
    (folder.code / _SUBMITTED).unlink(missing_ok=True)
    if this_job():  # so that a requeue keeps to it too
        (folder.code / _SUBMITTED).write_bytes(_with_job(original))
    pairs = ((c, original.parent / c.relative_to(folder.code)) for c in folder.code.rglob("*.py"))
    return [
        file for copy, file in pairs if file.is_file() and file.read_bytes() != copy.read_bytes()
    ]


def _copy(original: Path, folder: RunFolder) -> None:
    if original.is_relative_to(folder.code):
        raise ConfigError(f"{original} is in the folder where the run keeps copies. Move it.")
    files = [file for file in source_files(original) if not file.is_relative_to(folder.code)]
    if len(files) > MAX_FILES:
        raise ConfigError(
            f"{original} imports {len(files):,} files beside it, and a run copies up to "
            f"{MAX_FILES:,}. Install them as a package instead."
        )
    shutil.rmtree(folder.code, ignore_errors=True)
    with writing(folder.code):
        for file in files:
            copy = folder.code / file.relative_to(original.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
