"""The result of `offbeat plan`, as records for `--json` and as a table."""

import textwrap

from msgspec import Struct

from offbeat.output import aligned


class Range(Struct, frozen=True):
    """An estimate with its bounds."""

    low: float
    likely: float
    high: float

    def describe(self, form: str = "") -> str:
        low, likely, high = (
            format(value, form or (",.0f" if self.likely >= 10 else ".2g"))
            for value in (self.low, self.likely, self.high)
        )
        return f"{likely} ({low}-{high})".replace("%-", "-")


class Option(Struct, frozen=True):
    """One layout, with its overrides, memory and estimated times."""

    overrides: str
    is_given: bool  # it is the job's own layout
    learner: str
    learner_gpus: int
    weight_bytes: int  # these four are of the fullest learner GPU
    gradient_bytes: int
    optimizer_bytes: int
    learner_bytes: int  # with activations, and any critic or reference
    engines: str
    engine_gpus: int
    engine_weight_bytes: int
    cache_tokens: int  # of an engine
    step_s: Range
    sync_s: Range
    learner_idle: Range
    engines_idle: Range


class LayoutPlan(Struct, frozen=True):
    """The best layouts for a job, and what their estimates rest on."""

    job: str
    options: list[Option]  # the fastest first
    basis: list[str]
    notes: list[str]

    def describe(self) -> str:
        names = [f"{n}{'*' * option.is_given}" for n, option in enumerate(self.options, 1)]
        header = ["", "Learner", "GPUs", "GB", "Engines", "GPUs", "GB", "Step, s", "Sync, s"]
        rows = [[*header, "Learner idle", "Engines idle"]]
        numbered = [*zip(names, self.options, strict=True)]
        rows += [[name, *_cells(option)] for name, option in numbered]
        lines = [self.job, "", *aligned(rows)]
        own = " * is the job's own layout." * any(option.is_given for option in self.options)
        lines += ["", f"GB are on the fullest GPU, without an engine's cache.{own} Add to the job:"]
        lines += aligned([(name, option.overrides) for name, option in numbered])
        lines += ["", "The estimates rest on:", *(_item(text, "- ") for text in self.basis)]
        return "\n".join([*lines, *(_item(note, "note    ") for note in self.notes)])


def _cells(option: Option) -> list[str]:
    return [
        option.learner,
        str(option.learner_gpus),
        f"{option.learner_bytes / 1e9:.0f}",
        option.engines,
        str(option.engine_gpus),
        f"{option.engine_weight_bytes / 1e9:.0f}",
        option.step_s.describe(),
        option.sync_s.describe(),
        option.learner_idle.describe(".0%"),
        option.engines_idle.describe(".0%"),
    ]


def _item(text: str, mark: str) -> str:
    wrapper = textwrap.TextWrapper(100, mark, " " * len(mark))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.fill(text)
