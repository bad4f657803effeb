"""Checksums that cover a part of the model in each sync."""

from offbeat.weight_sync.checksums import Checksums
from offbeat.weight_sync.engine_layout import EngineLayout, EngineModelInfo


def test_rotating_checksums_cover_every_parameter_once():
    import torch

    names = [
        f"model.layers.{n}.mlp.{part}_proj.weight" for n in range(9) for part in ("gate", "up")
    ]
    checked = []
    for turn in range(5, 9):
        sums = Checksums(EngineLayout(tp=1), EngineModelInfo(kv_heads=1), turn=turn, every=4)
        for name in names:
            sums.add(name, torch.ones(2, 2))
        checked += sums.digests()
    assert sorted(checked) == [f"model.layers.{n}.mlp.gate_up_proj.weight" for n in range(9)]
