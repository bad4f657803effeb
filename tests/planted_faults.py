"""Test the tests: plant each fault of planted_faults.yaml, or those of the kinds that are named."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support.running import ROOT

FAULTS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def copy_code(target):
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in names.split("\0")[:-1]:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name, follow_symlinks=False)


def first_failure(copy, file, right, wrong, test):
    original = (copy / file).read_text()
    (copy / file).write_text(original.replace(right, wrong))
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=short", *shlex.split(test)]
    # Compiled files are known by their source's size and second, which a fault may leave alone.
    env = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)
    (copy / file).write_text(original)
    if done.returncode == pytest.ExitCode.OK:
        return None
    if done.returncode != pytest.ExitCode.TESTS_FAILED:
        sys.exit(f"`pytest {test}` did not run:\n{done.stdout}{done.stderr}")
    return re.search(r"^E +(.*)", done.stdout, re.M)[1][:160]


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy_code(Path(folder))
        for kind in sys.argv[1:] or FAULTS:
            for name, fault in FAULTS[kind].items():
                failure = first_failure(Path(folder), **fault)
                missed += failure is None
                print(f"{kind}: {name}\n    {failure or 'MISSED'}", flush=True)
    sys.exit(f"{missed} went unnoticed." if missed else 0)


if __name__ == "__main__":
    main()
