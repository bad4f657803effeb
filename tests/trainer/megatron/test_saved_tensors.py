"""Reading boxes of tensors that torch's own writer stored."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from offbeat.trainer.megatron.weights.saved_tensors import (
    SavedTensors,
    UnreadableCheckpoint,
    check_parts,
)
from tests.support.direct import bytes_read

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


def test_a_flipped_bit_is_found_however_the_readers_share_a_tensor(tmp_path, tensors):
    saved, rng = SavedTensors(tmp_path), np.random.default_rng(0)
    whole = (file := next(tmp_path.glob("*.distcp"))).read_bytes()

    def read_in_boxes(key, edges):
        parts = []
        for box in itertools.product(*map(itertools.pairwise, edges)):
            first, end = np.transpose(box)
            parts += saved.read(key, first, torch.empty((end - first).tolist()))
        check_parts(parts + parts[:1])  # as for tied embeddings

    for key, tensor in [*tensors.items()] * 10:
        edges = [sorted({0, n, *rng.integers(n, size=rng.integers(3))}) for n in tensor.shape]
        file.write_bytes(whole)
        read_in_boxes(key, edges)
        flipped = bytearray(whole)
        flipped[whole.index(tensor.numpy().tobytes()) + rng.integers(tensor.nbytes)] ^= 1
        file.write_bytes(flipped)
        with pytest.raises(UnreadableCheckpoint, match=f"{key} in .*distcp is damaged"):
            read_in_boxes(key, edges)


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
