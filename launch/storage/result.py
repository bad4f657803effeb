"""The result of a finished run, which its folder keeps as result.json."""

from msgspec import Struct
from msgspec.structs import replace

from offbeat.launch.storage.evaluations import Evaluation
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.files import read_json


class Result(Struct, frozen=True):
    """What `offbeat.train` returns."""

    run_dir: str
    model_dir: str
    steps: int
    score: float | None  # of the last evaluation, or without one the late rewards
    metrics: dict[str, int | float | None]  # of the last step
    evaluations: list[Evaluation]


def read_result(folder: RunFolder) -> Result | None:
    """The folder's result, or None if its run has not finished."""
    if not (folder.result.exists() and folder.model.exists()):
        return None
    result = read_json(folder.result, Result, "Delete it to go on.")
    # The folder may have moved.
    return replace(result, run_dir=str(folder.path), model_dir=str(folder.model))
