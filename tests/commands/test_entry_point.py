"""What all commands share: exit codes, refused flags, and imports that stay light."""

import subprocess
import sys

import pytest

from offbeat.cli import main
from offbeat.configs.text import printable


def test_errors_exit_with_2_and_cannot_drive_the_terminal(capsys):
    assert main(["train", "recipe=\x1b[2Jx"]) == 2
    assert capsys.readouterr().err.startswith("error: recipe=\\x1b[2Jx does not exist")
    assert printable("a\rb\x9b\né") == "a\\rb\\x9b\né"


@pytest.mark.parametrize("command", ["eval", "check", "improve", "train -m"])
def test_a_command_with_processes_of_its_own_refuses_torchrun(command, monkeypatch, capsys):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, "1")
    assert main(command.split()) == 2
    assert "without torchrun" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["check --gpus-per-node 4", "plan --gpu cpu --gpus 8"])
def test_a_count_of_gpus_needs_their_kind(command, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    assert "need a GPU" in capsys.readouterr().err


SIDE_FEATURES = """offbeat.serving offbeat.reporting offbeat.planning offbeat.checking offbeat.sweep
offbeat.improving.command offbeat.router.command offbeat.rollout.selection.world_model.model
tinker mcp sklearn playwright docker daytona modal wandb mlflow tensorboard openai anthropic"""


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("offbeat.cli", f"torch hydra numpy {SIDE_FEATURES}"),
        ("offbeat.launch.controller", f"torch ray {SIDE_FEATURES}"),
    ],
    ids=["cli", "controller"],
)
def test_light_imports_stay_light(module, absent):
    code = f"import sys, {module}; assert not set({absent.split()}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
