"""`offbeat train -m` on this machine."""

import json
import logging
import statistics

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser

from offbeat.cli import main
from offbeat.configs import sweeps
from offbeat.configs.compose import compose
from offbeat.sweep.outcome import SweepOutcome
from offbeat.sweep.trial import Trial, folder_name
from tests.support.running import Folder, Run, tiny_job, wait_until

BASE = ["model.path=m", "data.train=d"]


@pytest.mark.parametrize(
    ("override", "read", "values"),
    [
        ("train.lr=1e-6,3e-6", lambda c: c.train.lr, [1e-6, 3e-6]),
        ("train.seed=range(3)", lambda c: c.train.seed, [0, 1, 2]),
        ("engine=embedded,sglang", lambda c: c.engine.kind, ["embedded", "sglang"]),
        ("train.betas=[0.9,0.99],[0,0.5]", lambda c: c.train.betas, [(0.9, 0.99), (0, 0.5)]),
        ("train.betas=[0.9,0.99]", lambda c: c.train.betas, [(0.9, 0.99)]),
        (
            "data.train=é.csv,C(1).csv,2024_01",
            lambda c: c.data.train,
            ["é.csv", "C(1).csv", "2024_01"],
        ),
        ("data.train=[a,b],c", lambda c: c.data.train, [["a", "b"], "c"]),
        ("data.eval={x:a,y:b}", lambda c: c.data.eval, [{"x": "a", "y": "b"}]),
        (
            "data.system_prompt=Think, then answer",
            lambda c: c.data.system_prompt,
            ["Think, then answer"],
        ),
        (
            """data.system_prompt="It's a, b",'c\\d'""",
            lambda c: c.data.system_prompt,
            ["It's a, b", "c\\d"],
        ),
        (
            "data.chat_template_kwargs.think=true,false",
            lambda c: c.data.chat_template_kwargs["think"],
            [True, False],
        ),
    ],
)
def test_what_is_swept(override, read, values):
    parts = sweeps.split([*BASE, override])
    (grid,) = BasicSweeper.split_arguments(
        OverridesParser.create().parse_overrides(parts.swept), None
    )
    trials = [compose([*parts.shared, *map(sweeps.from_hydra, trial)]) for trial in grid]
    assert [*map(read, trials)] == values


@pytest.mark.parametrize(
    "override",
    ["judge.rubric=Right, and short?", "harness.command=cut -d, x", "sandbox.mounts=/a,/b"],
)
def test_a_comma_within_a_value_sweeps_nothing(override):
    assert sweeps.split([override]).shared == [override]


def test_a_trials_folder_is_its_own_and_inside_the_sweep():
    values = ["../a", ".._a", "/a", "x" * 300, "x" * 301, "é" * 300]
    names = {folder_name([f"data.train={value}"]) for value in values}
    assert len(names) == len(values)
    assert all("/" not in name and len(name.encode()) < 200 for name in names)
    assert folder_name(["train.seed=0", "train.lr=0.1"]) == "train.lr=0.1,train.seed=0"


def test_the_table_averages_seeds_and_counts_the_missing():
    scores = {(1, 0): 0.2, (1, 1): 0.4, (2, 0): 0.5, (2, 1): None}
    trials = [
        Trial([f"train.lr={lr}", f"train.seed={s}"], "", 0, x) for (lr, s), x in scores.items()
    ]
    assert [line.split() for line in SweepOutcome.of("", trials).describe().splitlines()[1:4]] == [
        ["train.lr", "score", "std", "seeds"],
        ["2", "0.500", "-", "1", "of", "2"],
        ["1", "0.300", "0.141", "2"],
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parallel.tp=1,3", "In the trial parallel.tp=3: parallel.tp=3 does not divide"),
        ("train.rl=1,2", "train.rl is not a config key"),
        ("train.lr=interval(0,1)", "needs a sweeper"),
        ("train.seed=range(1000000000)", "from 1 to 10,000 trials"),
        ("train.seed=range(0,3,0)", "Can't sweep train.seed"),
        ("train.seed=range(nan,3)", "Give finite numbers"),
        pytest.param("train.seed=1," + "9" * 5000, "whole number", id="long"),
        ("hydra/launcher=nonesuch", "nonesuch"),
    ],
)
def test_a_mistake_shows_before_any_trial(
    tmp_path, model_dir, tasks_file, capsys, override, message
):
    assert (
        main(["train", "-m", *tiny_job(model_dir, tasks_file), f"run.dir={tmp_path}", override])
        == 2
    )
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*/metrics.jsonl"))


def test_a_sweeps_copy_of_a_private_config_is_private(tmp_path, model_dir, tasks_file):
    (file := tmp_path / "mine.yaml").write_text("train: {lr: 0.001}")
    file.chmod(0o600)
    job = [*tiny_job(model_dir, tasks_file), f"run.dir={tmp_path}/sweep", "parallel.tp=3,5"]
    main(["train", "-m", "--config", str(file), *job])
    (copy,) = tmp_path.glob("sweep/.sweeps/*/shared.yaml")
    assert copy.stat().st_mode & 0o777 == 0o600


def test_a_sweep_shows_hydras_notes_and_no_other_librarys(tmp_path, model_dir, tasks_file):
    main(
        ["train", "-m", *tiny_job(model_dir, tasks_file), f"run.dir={tmp_path}", "parallel.tp=3,5"]
    )
    names = ["hydra.core", "hydra_plugins.sweeper", "some_library"]
    shown = [name for name in names if logging.getLogger(name).isEnabledFor(logging.INFO)]
    assert shown == ["hydra.core", "hydra_plugins.sweeper"]


@pytest.mark.slow
def test_four_trials_that_are_stopped_and_resumed(tmp_path, model_dir, tasks_file, warm):
    job = ("-m", "train.lr=0,1e-2", "train.seed=0,1", "train.steps=12", "--json")
    second = Folder(tmp_path / "run/train.lr=0,train.seed=1")
    with Run(tmp_path, model_dir, tasks_file, *job, launcher=warm) as run:
        wait_until(lambda: second.metrics, 200, "the second trial")
        run.process.terminate()
        run.finish(code=75)
    run = Run(tmp_path, model_dir, tasks_file, *job, launcher=warm).finish()
    assert run.output.count("finished already") == run.output.count("resume  from") == 1
    outcome = json.loads(run.output.splitlines()[-1])
    trials = [Folder(run.dir / trial["run_dir"]) for trial in outcome["trials"]]
    for trial in trials:
        trial.assert_whole(12, max_lag=1)
    best, worst = outcome["settings"]
    assert (best["overrides"], best["finished"], worst["finished"]) == ({"train.lr": "0.01"}, 2, 2)
    late = [
        line["reward/mean"] for t in trials if "lr=0.01" in t.dir.name for line in t.metrics[-2:]
    ]
    assert best["score"] == pytest.approx(statistics.mean(late))
