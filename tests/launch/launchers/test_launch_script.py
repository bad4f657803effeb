"""What slurm/launch.sh asks of Slurm. Stand-ins for its commands note their arguments.

test_cluster.py runs it on real Slurm, which here has no container plug-in.
"""

import subprocess

import pytest

from tests.support.running import ROOT


def launch(
    folder, code=0, state="RUNNING", argument="data.system_prompt=a $b *", stdout=None, **env
):
    tools = folder / "tools"
    tools.mkdir()
    # As on Slurm, a requeue sends the script SIGTERM.
    bodies = {"srun": f"exit {code}", "squeue": f"echo {state}", "scontrol": "kill $PPID"}
    for name, body in bodies.items():
        (tools / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >{name}.args\n{body}')
        (tools / name).chmod(0o755)
    env |= {"PATH": f"{tools}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    command = ["bash", ROOT / "slurm/launch.sh", argument]
    assert subprocess.run(command, cwd=folder, env=env, stdout=stdout).returncode == code
    assert not list(folder.glob(".offbeat-*"))
    return {path.stem: path.read_text().splitlines() for path in folder.glob("*.args")}


@pytest.mark.parametrize(
    ("env", "wanted"),
    [
        ({"OFFBEAT_VENV": "/my env"}, "/my env/bin/python3"),
        ({}, "PWD/.venv/bin/python3"),
        (
            {"OFFBEAT_IMAGE": "x.sif", "OFFBEAT_MOUNTS": "/d:/d"},
            "apptainer|exec|--nv|--bind|PWD:PWD,/d:/d|--pwd|PWD|x.sif|python3",
        ),
        (
            {"OFFBEAT_IMAGE": "x.sqsh"},
            "--container-image=x.sqsh|--container-mounts=PWD:PWD|--container-workdir=PWD|python3",
        ),
    ],
)
def test_where_python_comes_from(tmp_path, env, wanted):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("offbeat", "python3"):
        (tmp_path / ".venv/bin" / name).touch(0o755)
    arguments = launch(tmp_path, **env)["srun"]
    assert f"|{wanted}|-P|-m|offbeat.slurm|" in "|".join(arguments).replace(str(tmp_path), "PWD")
    assert arguments[-1] == "data.system_prompt=a $b *"


@pytest.mark.parametrize(("key", "mode"), [("", 0o600), ("tml-mine", 0o644)])
def test_an_output_that_will_hold_the_servers_key_is_private(tmp_path, key, mode):
    (output := tmp_path / "slurm-7.out").touch()
    output.chmod(0o644)
    with output.open("a") as file:
        launch(tmp_path, argument="serve", stdout=file, TINKER_API_KEY=key)
    assert output.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize(
    ("code", "state", "env", "requeued"),
    [
        (75, "RUNNING", {}, ["requeue", "7"]),
        (
            75,
            "RUNNING",
            {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"},
            ["requeue", "7_3"],
        ),
        (75, "COMPLETING", {}, None),
        (1, "RUNNING", {}, None),
    ],
)
def test_only_a_running_job_that_stopped_is_requeued(tmp_path, code, state, env, requeued):
    assert launch(tmp_path, code, state, **env).get("scontrol") == requeued
