"""The plain path's attention calls show each token just its window, with small masks."""

import random

import numpy as np
import pytest
import torch

from offbeat.trainer.megatron.layers.attention_plan import BlockPlan
from offbeat.trainer.packing import Packer
from tests.trainer.test_packing import random_sequences, sequence


def test_every_call_of_attention_sees_exactly_its_window(monkeypatch):
    monkeypatch.setattr("offbeat.trainer.megatron.layers.attention_plan._TILE", 16)
    for seed in range(60):
        rng = random.Random(seed)
        window = rng.choice([None, 1, 7, 16, 17, 100])
        (batch,) = Packer(random_sequences(rng), share=seed % 4 > 0).packs(10**5)
        plan, seen = BlockPlan(batch, torch.device("cpu"), torch.float32, seed % 3 == 0), []
        rows = np.arange(len(batch.tokens)) if plan.key_rows is None else plan.key_rows.numpy()
        for keys, calls in zip(
            np.split(rows, np.cumsum(plan.key_sizes)[:-1]), plan.calls(window), strict=True
        ):
            for call in calls:
                is_plain = type(call.mask) is torch.Tensor
                masks = (call.mask == 0).numpy() if is_plain else np.tri(call.queries, dtype=bool)
                seen += [keys[call.keys][mask] for mask in masks]
        for path in batch.paths:
            for at, row in enumerate(path):
                assert seen[row].tolist() == path[: at + 1][-(window or 0) :].tolist()


@pytest.mark.parametrize("window", [None, 4096])
def test_masks_grow_linearly_with_length(window):
    def mask_bytes(length):
        prompt = [1] * (length // 4)
        answers = [sequence(prompt + [token] * (length - len(prompt))) for token in (2, 3)]
        plan = BlockPlan(
            *Packer(answers, share=True).packs(10**6), torch.device("cpu"), torch.float32, False
        )
        masks = [call.mask for calls in plan.calls(window) for call in calls]
        return sum(
            s.nbytes() for s in {m.untyped_storage() for m in masks if type(m) is torch.Tensor}
        )

    assert 0 < mask_bytes(20_000) <= 10 * mask_bytes(2_000) < 30e6
