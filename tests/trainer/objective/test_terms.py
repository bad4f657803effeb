"""The table of loss terms: what follows from one entry."""

import subprocess
import sys

import pytest
import torch

from offbeat.trainer.objective import regularisers, traits
from offbeat.trainer.objective.regularisers import Term
from tests.trainer.objective.worked import BATCH, REWARDS, SAMPLE, configured, loss_and_gradient

IS_REWARDED = torch.tensor(REWARDS)[SAMPLE] > 0


@pytest.mark.parametrize(
    ("mean_over", "shares"),
    [(None, torch.full([18], 1 / 18)), (lambda t: t.rewards > 0, IS_REWARDED / IS_REWARDED.sum())],
    ids=["aggregated", "own mean"],
)
def test_an_entry_is_summed_normalised_measured_and_trains_flat_groups(
    monkeypatch, mean_over, shares
):
    config = configured("grpo")
    _, without, _ = loss_and_gradient(config)
    assert traits.ignores_flat_groups(config.method)
    term = Term(
        is_used=lambda method: True,
        coef=lambda method, step: 0.5,
        loss=lambda t, ratio, method: t.logprobs.square(),
        metrics=lambda t: {"squares": t.logprobs.square()},
        mean_over=mean_over,
    )
    monkeypatch.setitem(regularisers.TERMS, "squares", term)
    _, gradient, metrics = loss_and_gradient(config)
    assert torch.allclose(gradient - without, BATCH["logprobs"] * shares, atol=1e-6)
    assert metrics["squares"].equal(BATCH["logprobs"].square())
    assert not traits.ignores_flat_groups(config.method)
    assert traits.has_batch_statistics(config.method) == (mean_over is not None)


@pytest.mark.parametrize(
    "settings",
    [
        "kl_k3",
        "skywork_adaptive_entropy",
        "grpo method.positive_nll=0.1",
        "grpo method.teacher.path=t",
        "echo agent=chat",
    ],
)
def test_a_further_term_makes_flat_groups_train(settings):
    assert not traits.ignores_flat_groups(configured(settings).method)


def test_the_controller_can_read_the_table_without_torch():
    code = "import sys, offbeat.trainer.objective.traits; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
