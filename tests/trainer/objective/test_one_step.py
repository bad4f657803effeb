"""Every preset makes a step on a tiny real model, with no engine, actor or controller."""

import json
import math
import subprocess
import sys

import pytest

from offbeat.configs.presets import preset_ids
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

# The learner's share of the metrics that the detectors of failures read.
FOR_DETECTORS = (
    "entropy mismatch/kl mismatch/squared mismatch/ratio mismatch/weighted_ratio "
    "mismatch/outliers correction/gated"
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    worker = [sys.executable, "-m", "tests.trainer.objective.preset_worker", str(folder)]
    subprocess.run(worker, cwd=ROOT, check=True, timeout=300)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("id", preset_ids())
def test_a_step_moves_the_weights_and_reports_its_metrics(results, id):
    result = results[id]
    assert "error" not in result, result["error"]
    assert math.isfinite(result["loss"]) and result["moved"] > 0
    assert len(result["grad_norms"]) == result["minibatches"]
    assert all(0 < norm < math.inf for norm in result["grad_norms"])
    if id not in ("sft", "dpo"):
        assert all(math.isfinite(result[name]) for name in FOR_DETECTORS.split())
        assert result["mismatch/fresh_kl"] < 1e-9
