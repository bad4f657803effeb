"""Offloaded state keeps its bits. test_cuda_branch.py checks that no copy of it blocks the host."""

import numpy as np
import pytest
import torch

from offbeat.trainer.megatron import offload
from offbeat.trainer.megatron.offload import MOMENTS, HostCopy, OffloadedAdamW
from tests.support.lazy_streams import LazyStreams

BUCKET_BYTES = 4096


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(offload, "_BUCKET_BYTES", BUCKET_BYTES)


def random_tensors(seed):
    torch.manual_seed(seed)
    return [torch.randn(*shape) for shape in np.random.default_rng(seed).integers(1, 40, (9, 2))]


def adamw(kind, parameters):
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    groups = [{"params": parameters[:4], "weight_decay": 0.3}, {"params": parameters[4:]}]
    return kind(groups, lr=0.1, betas=(0.8, 0.9), weight_decay=0, fused=True)


@pytest.mark.parametrize("seed", range(10))
def test_offloaded_adamw_gives_plain_adamws_bits_in_any_order_of_streams(seed, monkeypatch):
    wanted, got = random_tensors(seed), random_tensors(seed)
    plain, offloaded = adamw(torch.optim.AdamW, wanted), adamw(OffloadedAdamW, got)
    grads = [[*map(torch.randn_like, wanted)] for _ in range(3)]

    def train(optimizer, parameters):
        for step in grads:
            for parameter, grad in zip(parameters, step, strict=True):
                parameter.grad.copy_(grad)
            optimizer.step()

    train(plain, wanted)
    with LazyStreams(seed) as streams:
        monkeypatch.setattr(torch, "get_device_module", lambda device: streams)
        monkeypatch.setattr(
            torch.Tensor, "zero_", lambda tensor: tensor.numpy().fill(0)
        )  # the host's
        offloaded.allocate(0)
        train(offloaded, got)
        assert not got[0].equal(wanted[0])  # since nothing has waited yet
        moments = offloaded.moments()
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.equal(theirs)
        for kind in MOMENTS:
            assert torch.cat(moments[ours][kind]).equal(plain.state[theirs][kind].flatten())


def test_rounding_buckets_to_powers_of_two_wastes_less_than_one_of_them():
    optimizer = adamw(OffloadedAdamW, [torch.zeros(64 * 33) for _ in range(9)])
    optimizer.step()
    pieces = [piece for held in optimizer.moments().values() for piece in held[MOMENTS[0]]]
    sizes = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in pieces}
    pinned = sum(1 << (size - 1).bit_length() for size in sizes.values())
    assert 0 <= pinned - 9 * 64 * 33 * 8 < BUCKET_BYTES


def test_offloaded_tensors_and_their_views_come_back(monkeypatch):
    monkeypatch.setattr(offload, "_HOST", "none")
    kept = [*random_tensors(0), torch.randn(3001).bfloat16(), torch.empty(0)]
    kept.append(kept[0][1:])
    wanted, gradient = [tensor.clone() for tensor in kept], torch.ones(5)
    copy = HostCopy()
    copy.restore()  # which has nothing to do yet
    copy.offload(kept, zeros=[gradient, gradient[2:]])
    assert not any(tensor.untyped_storage().nbytes() for tensor in [*kept, gradient])
    copy.offload(kept)  # a second call keeps the first copy
    copy.restore()
    assert all(map(torch.equal, kept, wanted)) and not gradient.any()
