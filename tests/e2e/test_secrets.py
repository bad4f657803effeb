"""Values from the environment reach no file, message or log."""

import json
import random

import pytest
import yaml

from offbeat import ConfigError, cli
from offbeat.configs import hiding, sweeps
from offbeat.configs.compose import compose, read_config, to_yaml
from offbeat.launch.storage.config_file import saved_config, shown_config, write_config
from offbeat.launch.storage.resume import changed_keys
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.rollout.engines import engine_list
from offbeat.runtime.log_file import pipe_into
from tests.support.http_stand_ins import PaidModel, serving
from tests.support.running import Run, assert_holds_no

SECRET, REFERENCE = "sk-4f9a77c1e2", "${oc.env:X}"
BASE = ["model.path=m", "data.train=t.jsonl"]


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv("X", SECRET)
    yield
    read_config([], None)  # this process forgets the references


@pytest.mark.parametrize(
    ("overrides", "value"),
    [
        (["judge.model=${oc.env:X}"], SECRET),
        (["judge.model=a-${oc.env:X,default}", "log.project=${judge.model}"], SECRET),
        (["harness.env_args={auth:{keys:['${oc.env:X}']}}"], "qZ"),
        (["data.train={a:${oc.env:X}/t.jsonl}"], SECRET),
        (["engine.args=--tag ${oc.env:X}"], SECRET),
        (["engine.urls=${oc.env:X}"], "http://one:1,http://two:2"),
        (["train.seed=${oc.env:X}", "data.system_prompt=${oc.env:Y} ${"], "918273"),
        (["train.lr=${oc.decode:${oc.env:X}}"], "0.918273"),
        (["model.dtype=${oc.env:X}"], "bfloat16"),
    ],
)
def test_a_stored_config_holds_the_reference_and_reads_back(
    tmp_path, monkeypatch, overrides, value
):
    monkeypatch.setenv("X", value)
    config, folder = read_config([*BASE, *overrides], None), RunFolder(tmp_path)
    write_config(folder, config)
    assert_holds_no(value, tmp_path)
    assert read_config([], folder.config) == saved_config(folder) == config
    assert not changed_keys(folder, config)
    shown = shown_config(folder)
    assert value not in json.dumps(shown)
    monkeypatch.delenv("X")  # as for a colleague who writes the report
    assert shown_config(folder) == shown


def test_a_resume_names_a_changed_variable_and_neither_value(tmp_path, monkeypatch):
    job, folder = [f"judge.model={REFERENCE}", "train.seed=${oc.env:N}"], RunFolder(tmp_path)
    monkeypatch.setenv("N", "5")
    write_config(folder, read_config(job, None))
    assert not changed_keys(folder, read_config([f"judge.model={SECRET}", "train.seed=5"], None))
    monkeypatch.setenv("X", "another")
    assert changed_keys(folder, read_config(job, None)) == [
        f"judge.model is '{REFERENCE}', and that variable has changed"
    ]
    monkeypatch.delenv("N")
    with pytest.raises(ConfigError, match=r"train\.seed=.*N.*Set that variable"):
        saved_config(folder)


@pytest.mark.parametrize("key", ["train.lr", "model.dtype", "engine.urls", "reward", "data.replay"])
def test_an_error_quotes_the_reference(key, tmp_path, capsys):
    assert cli.main(["train", *BASE, f"run.dir={tmp_path}/run", f"{key}={REFERENCE}"]) == 2
    assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_show_config_prints_the_reference(flags, capsys):
    assert cli.main(["train", "--show-config", *flags, *BASE, f"run.dir={REFERENCE}"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["run"]["dir"] == REFERENCE


def test_a_copied_run_with_references_goes_on_in_the_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("X", str(tmp_path / "original"))
    monkeypatch.setenv("N", "5")
    (copy := RunFolder(tmp_path / "copy")).create()
    write_config(copy, read_config([f"run.dir={REFERENCE}", "train.seed=${oc.env:N}"], None))
    assert read_config([], copy.config).run.dir == str(copy.path)


def test_a_config_that_was_made_private_stays_so_on_a_resume(tmp_path):
    write_config(folder := RunFolder(tmp_path), compose(BASE))
    folder.config.chmod(0o600)
    write_config(folder, compose([*BASE, "train.steps=9"]))
    assert folder.config.stat().st_mode & 0o777 == 0o600 and saved_config(folder).train.steps == 9


def test_a_default_after_a_comma_is_no_sweep():
    assert not sweeps.split(["judge.model=${oc.env:X,small}"]).swept


def test_the_list_of_engines_holds_references(tmp_path, monkeypatch):
    monkeypatch.setenv("X", "http://one:1,http://two:2")
    config = compose([*BASE, "engine=sglang", f"engine.urls={REFERENCE}"])
    engine_list.write(path := tmp_path / "engines.txt", config.engine.urls)
    assert "one:1" not in path.read_text() + to_yaml(config)
    assert engine_list.parse(path.read_bytes(), path) == ["http://one:1", "http://two:2"]


def test_a_value_is_hidden_however_the_output_is_cut(tmp_path):
    hiding.hide({SECRET: REFERENCE})
    rng, text = random.Random(0), f"sk-4 {SECRET}{SECRET} s{SECRET}\nsk"
    for _ in range(200):
        shown, held, cuts = "", "", sorted(rng.choices(range(len(text)), k=5))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            whole, held = hiding.split_unfinished(held + text[start:end])
            shown += hiding.hidden(whole)
        assert shown + hiding.hidden(held) == text.replace(SECRET, REFERENCE)
    with pipe_into(tmp_path / "log") as (fd, copier), open(fd, "w", closefd=False) as pipe:
        pipe.write(text)
    copier.join()
    assert (tmp_path / "log").read_text() == text.replace(SECRET, REFERENCE)


TALKATIVE = """
import os
def f(completion, task):
    print("my key is", os.environ["X"])
    if task.get("fails"):
        raise ValueError(os.environ["X"])
    return len(completion) % 3
"""


def test_an_evaluation_shows_no_value(tmp_path, capfd):
    (tmp_path / "r.py").write_text(TALKATIVE)
    rows = [{"prompt": f"q{n}", "fails": n == 0} for n in range(4)]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with serving(model := PaidModel(lambda asked: "hi")) as url:
        job = [f"model.url={url}", f"model.path={REFERENCE}", f"data.eval={tmp_path}/d.jsonl"]
        cli.main(["eval", *job, f"reward={tmp_path}/r.py:f", f"run.dir={tmp_path}/e"])
    printed = "".join(capfd.readouterr())
    assert model.requests[0]["model"] == SECRET
    assert f"my key is {REFERENCE}" in printed
    assert SECRET not in printed and "workers/process.py" not in printed
    assert_holds_no(SECRET, tmp_path / "e")


def test_a_sweep_resumes_and_reports_with_no_value_in_any_file(
    tmp_path, model_dir, tasks_file, warm, monkeypatch
):
    (home := tmp_path / SECRET).mkdir()
    (home / "model").symlink_to(model_dir)
    (home / "tasks.jsonl").symlink_to(tasks_file)
    (home / "r.py").write_text(TALKATIVE)
    place = f"{tmp_path}/{REFERENCE}"
    job = [f"model.path={place}/model", f"data.train={place}/tasks.jsonl", f"reward={place}/r.py:f"]
    job += [f"run.dir={place}/sweep", "data.eval_fraction=0.05", "-m", "train.seed=choice(1)"]
    for steps in (1, 2):
        run = Run(tmp_path, model_dir, tasks_file, *job, f"train.steps={steps}", launcher=warm)
        assert SECRET not in run.finish().output
    assert "resume  from" in run.output
    assert f"my key is {REFERENCE}" in (home / "sweep/train.seed=1/logs/actor-0.log").read_text()
    monkeypatch.delenv("X")
    assert cli.main(["report", str(home / "sweep")]) == 0
    for path in [*home.glob("sweep/**/*.pyc"), *home.glob("sweep/**/.metadata")]:
        path.unlink()  # Python and torch note in these where the file itself lies
    assert_holds_no(SECRET, home / "sweep")
