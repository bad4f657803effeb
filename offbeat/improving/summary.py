"""Summarises the folder of `offbeat improve`, for its own output, `status` and `report`."""

import itertools
from pathlib import Path

from msgspec import Struct

from offbeat.improving.folder import RoundsFolder
from offbeat.improving.records import Comparison, Paid, Pair, Round
from offbeat.launch.storage.config_file import saved_config
from offbeat.runtime import lock
from offbeat.runtime.files import read_json, read_lines


class Summary(Struct, frozen=True):
    """The rounds so far, what they cost, and the policy and world model that are kept."""

    run_dir: str
    state: str  # "finished", "running" or "not running"
    stage: str | None  # the last that began, unless it has finished
    planned_rounds: int
    rounds: list[Round]
    paid: int  # real evaluations
    cost: float  # theirs
    incumbent: Pair
    model_dir: str | None
    world_model: str | None
    test: Comparison | None  # the baseline, and the last incumbent if it is another

    def rows(self) -> list[tuple[str, str]]:
        resumes = ". The same command resumes" * (self.state == "not running")
        rows = [
            ("run", self.run_dir),
            ("state", f"{self.state}{f', at {self.stage}' if self.stage else ''}{resumes}"),
            ("rounds", f"{len(self.rounds)} of {self.planned_rounds}"),
            ("paid", f"{self.paid:,} real evaluations, at a cost of {self.cost:,.6g}"),
            ("kept", self.incumbent.describe()),
            ("model", self.model_dir),
            ("world", self.world_model),
            ("test", _change(self.test) if self.test else "not opened"),
        ]
        return [(label, text) for label, text in rows if text]

    def describe(self) -> str:
        lines = [f"{label:<8}{text}" for label, text in self.rows()]
        return "\n".join([*lines, *map(describe_round, self.rounds)])


def summarise(path: Path) -> Summary:
    folder = RoundsFolder(path)
    folder.read_marker()
    config = saved_config(folder.run, is_for_show=True)
    verdicts = map(folder.verdict, itertools.count(1))
    rounds = [read_json(verdict, Round) for verdict in itertools.takewhile(Path.exists, verdicts)]
    *_, kept = Pair(), *(result.challenger for result in rounds if not result.objection)
    test = read_json(folder.test, Comparison) if folder.test.exists() else None
    is_done = bool(test) or (len(rounds) == config.improve.rounds and kept == Pair())
    is_live = not is_done and lock.is_held(folder.run.lock, 4 * lock.BEAT_S)
    costs = [paid.feedback.cost for paid in read_lines(folder.feedback, Paid)]
    return Summary(
        str(folder.path),
        "finished" if is_done else "running" if is_live else "not running",
        folder.stage.read_text() if folder.stage.exists() and not is_done else None,
        config.improve.rounds,
        rounds,
        len(costs),
        sum(costs),
        kept,
        str(folder.policy(kept.policy)) if kept.policy else config.model.path,
        str(folder.world(kept.world)) if kept.world else None,
        test,
    )


def describe_round(result: Round) -> str:
    verdict = f"rejected: {result.objection}" if result.objection else "promoted"
    return f"round {result.number} {verdict}. Dev {_change(result.dev)}. {guidance_of(result)}"


def guidance_of(result: Round) -> str:
    if not result.guidance:
        return "No world model"
    use = "unused" if result.challenger.world is None else "used"
    return f"World model {result.guidance.gain:+.3f}, {use}"


def _change(comparison: Comparison) -> str:
    before, after = comparison.before, comparison.after
    return (
        f"{before.score:.3f} to {after.score:.3f}, p = {comparison.p_value:.2g}, "
        f"cost {before.cost:.3g} to {after.cost:.3g}"
    )
