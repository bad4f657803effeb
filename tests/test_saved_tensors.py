"""Reading boxes of tensors that torch's own writer stored."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from offbeat.trainer.saved_tensors import SavedTensors, UnreadableCheckpoint
from tests.direct import bytes_read

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def tensors(tmp_path):
    torch.manual_seed(0)
    tensors = {"1": torch.randn(9000), "2": torch.randn(90, 70), "3": torch.randn(9, 30, 40)}
    dcp.save(tensors, checkpoint_id=tmp_path, no_dist=True)
    return tensors


def test_a_box_is_read_and_little_else(tmp_path, tensors):
    saved, rng = SavedTensors(tmp_path), np.random.default_rng(0)
    saved.read("1", [0], torch.empty(1))  # which may import modules
    for key, tensor in [*tensors.items()] * 20:
        is_cut = rng.random(tensor.ndim) < 0.6
        corner = rng.integers(tensor.shape) * is_cut
        shape = np.where(is_cut, rng.integers(1, tensor.shape), tensor.shape)
        inside = tensor[tuple(map(slice, corner, corner + shape))]
        got, wanted = torch.zeros(2, *shape)
        wanted[tuple(map(slice, inside.shape))] = inside
        before = bytes_read()
        saved.read(key, corner, got)
        assert inside.nbytes <= bytes_read() - before < inside.nbytes + 1500
        assert got.equal(wanted)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "distcp is cut short"),
        (lambda file: file.write_bytes(bytes(file.stat().st_size)), "not a zip file"),
        (lambda file: file.unlink(), "No such file"),
        (lambda file: file.with_name(".metadata").write_text("?"), "invalid load key"),
    ],
)
def test_damage_is_reported(tmp_path, tensors, damage, message):
    damage(next(tmp_path.glob("*.distcp")))
    with pytest.raises(UnreadableCheckpoint, match=message):
        saved = SavedTensors(tmp_path)
        for key, tensor in tensors.items():
            saved.read(key, [0] * tensor.ndim, tensor)
