"""The presets against values that were worked out apart from this code."""

import pytest
import torch

from tests.trainer.objective.worked import (
    SAMPLE,
    UNWEIGHTED,
    WORKED,
    advantaged,
    configured,
    loss_and_gradient,
    numbers,
    worked_groups,
)

# The worked values have no weight unless a method brings its own. Some have stronger settings.
SETTINGS = {
    "base": "grpo",
    "grpo": "grpo_paper",
    "reinforce_pp": "reinforce_pp method.reward.kl=0.1",
    "ppo": "ppo method.credit.lam=0.95",
    "opsm": "opsm method.correction.negative_drift=0.2",
    "unbiased_kl": "unbiased_kl method.kl.coef=0.04",
}
WEIGHTED = ("tis", "mis", "flash_reinforce")


def worked(name):
    config = configured(f"{SETTINGS.get(name, name)} {'' if name in WEIGHTED else UNWEIGHTED}")
    return config, advantaged(config, worked_groups(1) if name == "flash_reinforce" else None)


@pytest.mark.parametrize("name", WORKED["advantages"])
def test_advantages(name):
    expected = torch.tensor(numbers(WORKED["advantages"][name]))
    expected, tolerance = (expected[SAMPLE], 2e-5) if len(expected) == 6 else (expected, 1e-4)
    assert worked(name)[1].advantages.tolist() == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("name", WORKED["losses"])
def test_loss_and_gradient(name):
    loss, gradient, _ = loss_and_gradient(*worked(name))
    assert loss == pytest.approx(WORKED["losses"][name][0], abs=2e-5)
    assert gradient.tolist() == pytest.approx(numbers(WORKED["losses"][name][1]), abs=2e-5)
