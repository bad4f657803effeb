"""TRL's own loss code, given the tensors that ours gets."""

import functools
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.trainer.objective.worked import (
    BATCH,
    ENTROPY,
    LENGTHS,
    UNWEIGHTED,
    advantaged,
    configured,
    loss_and_gradient,
)

TRUNCATED = {"vllm_importance_sampling_mode": "token_truncate"}
MASKED = {"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_min": 0.5}
SEQUENCE = {"importance_sampling_level": "sequence"}
# By our settings, TRL's. Only those that name a mode weigh by the sampler's log-probs.
CASES = {
    "dapo_token_loss": {},
    "grpo_paper": {"loss_type": "grpo", "beta": 0.04},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "dapo_clip_higher": {"epsilon_high": 0.28},
    "intellect2_two_sided_clip": {"delta": 4.0},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "gspo": {"loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4, **SEQUENCE},
    "luspo": {"loss_type": "luspo", "epsilon": 2e-3, "epsilon_high": 2.5e-3, **SEQUENCE},
    "sapo": {"loss_type": "sapo"},
    "gmpo": {"epsilon": 0.4, "epsilon_high": 0.4},
    "high_entropy_tokens": {"top_entropy_quantile": 0.2, "epsilon_high": 0.28},
    "opsm method.correction.negative_drift=0.2": {"off_policy_mask_threshold": 0.2},
    "unbiased_kl": {"beta": 0.001, "use_bias_correction_kl": True},
    "vespo method.ratio.anchor=old": {"loss_type": "vespo"},
    "tis": {**TRUNCATED, "vllm_importance_sampling_clip_max": 2.0},
    "mis": {**MASKED, "vllm_importance_sampling_clip_max": 5.0},
}


def padded(flat):
    return pad_sequence(flat.split(LENGTHS), batch_first=True)


def trl_trainer(name, settings, logprobs, folder):
    """Made without its constructor, which wants a model, data and rewards."""
    trl = pytest.importorskip("trl")
    from accelerate import Accelerator
    from trl.experimental.gmpo import GMPOTrainer

    defaults = {"loss_type": "dapo", "epsilon_high": 0.2, "use_bias_correction_kl": False}
    args = trl.GRPOConfig(folder, use_cpu=True, max_completion_length=4, **defaults | settings)
    args.steps_per_generation = 1
    trainer = object.__new__(GMPOTrainer if name == "gmpo" else trl.GRPOTrainer)
    vars(trainer).update(
        vars(args),
        args=args,
        epsilon_low=args.epsilon,
        use_vllm="vllm_importance_sampling_mode" in settings,
        accelerator=Accelerator(cpu=True),
        model=SimpleNamespace(training=True),
        current_gradient_accumulation_steps=1,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        _metrics=defaultdict(functools.partial(defaultdict, list)),
        _get_per_token_logps_and_entropies=lambda *_, **__: (
            padded(logprobs),
            padded(ENTROPY),
            None,
        ),
    )
    return trainer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_match(name, tmp_path):
    config = configured(name if name in ("tis", "mis") else f"{name} {UNWEIGHTED}")
    tokens, logprobs = advantaged(config), BATCH["logprobs"].clone().requires_grad_()
    mask = padded(torch.ones(18))
    inputs = {
        **dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask),
        "advantages": padded(tokens.advantages)[:, 0],
        "old_per_token_logps": padded(BATCH["old"]),
        "sampling_per_token_logps": padded(BATCH["behaviour"]),
        "ref_per_token_logps": padded(BATCH["reference"]),
        "num_items_in_batch": mask.sum(),
    }
    theirs = trl_trainer(name, CASES[name], logprobs, str(tmp_path))._compute_loss(None, inputs)
    loss, gradient, _ = loss_and_gradient(config, tokens)
    assert gradient.any()
    assert loss == pytest.approx(theirs.item(), abs=1e-6)
    assert torch.allclose(gradient, torch.autograd.grad(theirs, logprobs)[0], atol=1e-6)
