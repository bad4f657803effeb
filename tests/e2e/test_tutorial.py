"""The shell blocks of docs/tutorial.md, run as written, with a tiny model and real Slurm."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import ROOT, Folder

pytestmark = pytest.mark.cluster


def test_the_tutorial_works_as_written(tmp_path, model_dir, warm):
    if "OFFBEAT_TEST_CLUSTER" not in os.environ:  # or sbatch could reach a real cluster
        pytest.fail("Run this with `make test-cluster`.")
    page = (ROOT / "docs/tutorial.md").read_text()
    *blocks, on_gpus = re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)
    assert "--gpus-per-node" in on_gpus  # tests/test_docs.py checks its keys

    (tmp_path / "slurm").symlink_to(ROOT / "slurm")  # all that the page uses of the clone
    # Only this shell's commands start warm. The Slurm job starts as a user's would.
    script = "\n".join([f'offbeat() {{ {shlex.join(warm)} "$@"; }}', *blocks])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euxc", script],
        cwd=tmp_path,
        env=os.environ | {"MODEL": str(model_dir), "PATH": path, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout, *(log.read_text() for log in tmp_path.glob("tutorial/slurm.out")))
    assert done.returncode == 0
    assert "prefers a task's own answer" in done.stdout and "No mistake was found." in done.stdout

    laptop, cluster = Folder(tmp_path / "runs/laptop"), Folder(tmp_path / "runs/cluster")
    assert [line["step"] for line in laptop.metrics] == [*range(1, 33)]
    assert [line["version"] for line in laptop.evals] == [0, 10, 20, 30, 32]
    assert (laptop.dir / "report.html").exists()
    assert "step 30" in json.loads((tmp_path / "runs/laptop-eval/result.json").read_text())["model"]
    assert list(tmp_path.glob("tutorial/model/*.safetensors"))
    assert len(cluster.metrics) == 5 and (cluster.dir / "result.json").exists()
