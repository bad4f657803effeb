"""What the tuned kernels launch and move at real sizes. Meta tensors stand for a GPU's."""

import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from offbeat.trainer.kernels.flash_plan import flash_calls
from offbeat.trainer.logprobs import Head, token_scores
from offbeat.trainer.packing import LOGITS_BYTES
from offbeat.trainer.scoring import Scoring
from offbeat.trainer.softmax import Softmax
from tests.trainer.kernels.trees import group, random_pack, visible

triton = pytest.importorskip("triton")

from offbeat.trainer.kernels import tiles  # noqa: E402
from offbeat.trainer.kernels.flash_attention import flash_attention  # noqa: E402
from offbeat.trainer.kernels.grouped_linear import grouped_linear  # noqa: E402
from offbeat.trainer.kernels.permutation import Permutation  # noqa: E402
from offbeat.trainer.kernels.rotary import rotate  # noqa: E402
from offbeat.trainer.kernels.softmax import TritonSoftmax  # noqa: E402
from offbeat.trainer.kernels.swiglu import swiglu  # noqa: E402

aten, CPU, META = torch.ops.aten, torch.device("cpu"), torch.device("meta")
VOCAB_SIZE = 151_936
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}
TYPES |= {int: "i32", float: "fp32"}


class Calls(TorchDispatchMode):
    """Records torch's operators and Triton's launches, each as its name, arguments and results."""

    def __init__(self):
        super().__init__()
        self.operators, self.launches = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.append((func, args, result))
        return result

    def of(self, operator):
        return [args for func, args, _ in self.operators if func.overloadpacket is operator]


@pytest.fixture
def calls(monkeypatch):
    class Launcher:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **options: calls.launches.append((self.kernel, args, options))

    calls, launch = Calls(), tiles.launch
    monkeypatch.setattr(tiles, "launch", lambda kernel, *rest: launch(Launcher(kernel), *rest))
    with calls:
        yield calls


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META, requires_grad=dtype.is_floating_point)


def attend(pack):
    q, k, v = (empty(len(pack.tokens), heads, 128) for heads in (32, 8, 8))
    flash_attention(q, k, v, flash_calls(pack, META), 0.1).sum().backward()
    return k


def score(softmax, rows, hidden_size, scoring):
    head = Head(VOCAB_SIZE, None, LOGITS_BYTES["cuda"], softmax)
    targets = np.random.default_rng(0).integers(VOCAB_SIZE, size=(rows, 1))
    hidden, weight = empty(rows, hidden_size), empty(VOCAB_SIZE, hidden_size)
    scores = token_scores(hidden, [weight], np.arange(rows), targets, head, scoring)
    torch.autograd.grad(scores.sum(), [hidden, weight])


def test_the_flash_calls_show_each_token_its_own_prefix_once():
    for seed in range(300):
        pack = random_pack(random.Random(seed))
        seen = np.zeros((len(pack.tokens),) * 2, int)
        for index, call in enumerate(flash_calls(pack, CPU)):
            sides = [
                np.split(side.index.numpy(), side.lengths.starts[1:-1].tolist())
                for side in (call.queries, call.keys)
            ]
            assert len(call.queries.index.unique()) == len(call.queries.index)
            for queries, keys in zip(*sides, strict=True):
                shift = len(keys) - len(queries) if index == 0 else len(keys)
                seen[np.ix_(queries, keys)] += np.tri(len(queries), len(keys), shift, int)
        assert (seen == visible(pack)).all(), seed


def test_16_answers_to_a_long_prompt_take_two_calls_and_no_copy_of_a_key(calls):
    pack = group(4096, [[answer] * 256 for answer in range(1, 17)])
    all_keys, rows = attend(pack), 4096 + 16 * 255
    for operator, place in (
        (aten._flash_attention_forward, 1),
        (aten._flash_attention_backward, 2),
    ):
        keys = [arguments[place] for arguments in calls.of(operator)]
        assert [len(k) for k in keys] == [rows, 4096]
        assert all(
            k.untyped_storage() is all_keys.untyped_storage() for k in keys
        )  # 1 for each row


def test_answers_that_open_alike_need_no_further_calls():
    openings = itertools.product([1, 2], repeat=4)
    own, shared = flash_calls(pack := group(4096, [[*o] + [3] * 252 for o in openings]), CPU)
    assert len(own.keys.index) < 1.01 * len(pack.tokens) and shared.keys.run == slice(0, 4096)


def test_a_prompt_is_not_copied_however_long_the_answers_are():
    own, shared = flash_calls(pack := group(100, [[answer] * 8000 for answer in range(1, 9)]), CPU)
    assert (own.keys.run, shared.keys.run) == (slice(0, len(pack.tokens)), slice(0, 100))


def bytes_moved(calls):
    """Each kernel reads its inputs and writes its outputs once. An index touches few elements."""
    moved = 0
    for func, args, result in calls.operators:
        if func.overloadpacket is aten.index:
            args = args[1:]
        elif func.overloadpacket is aten.index_put_:
            args, result = args[1:], args[2]
        if not func.is_view and "empty" not in str(func):
            moved += sum(x.nbytes for x in tree_leaves((args, result)) if torch.is_tensor(x))
    for kernel, args, _ in calls.launches:
        rewritten = [args[0]] if kernel.__name__ == "_gradient" else []
        moved += sum(x.nbytes for x in [*args, *rewritten] if torch.is_tensor(x))
    return moved


@pytest.mark.parametrize("has_entropy_bonus", [False, True])
@pytest.mark.parametrize(("rows", "hidden_size"), [(4096, 4096), (8192, 1024), (32768, 2048)])
def test_a_logit_costs_under_20_bytes_of_traffic(calls, rows, hidden_size, has_entropy_bonus):
    """Everything counts: both passes, the products, their weights and the hidden states."""
    score(TritonSoftmax(), rows, hidden_size, Scoring(0.7, has_entropy_bonus))
    tuned = bytes_moved(calls) / (rows * VOCAB_SIZE)
    score(Softmax(), rows, hidden_size, Scoring(0.7, has_entropy_bonus))
    plain = bytes_moved(calls) / (rows * VOCAB_SIZE) - tuned
    print(f"{tuned:.1f} bytes a logit, and {plain:.1f} on the plain path")
    assert 12 < tuned < 20 and plain > 3 * tuned


@pytest.mark.skipif(bool(os.getenv("TRITON_INTERPRET")), reason="the interpreter can't compile")
def test_every_triton_kernel_builds_for_sm_90(calls, tmp_path, monkeypatch):
    """With the arguments that the learner's own code gives it."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    attend(group(512, [[1] * 9, [2] * 9]))
    score(TritonSoftmax(), 64, 64, Scoring(0.7))
    score(TritonSoftmax(), 64, 64, Scoring(0.7, has_spread=True, drop=0.5))
    waves = empty(99, 64, dtype=torch.float32).detach()
    rotate(empty(99, 8, 128), waves, waves).sum().backward()
    swiglu(empty(99, 1, 6144)).sum().backward()
    permutation = Permutation.by_expert(empty(99, 8, dtype=torch.int64))
    counts, weights = empty(2, dtype=torch.int64), empty(2, 1536, 2048).unbind()
    rows = grouped_linear(permutation.permute(empty(99, 2048)), counts, weights)
    permutation.unpermute(swiglu(rows, empty(99 * 8, dtype=torch.float32))).sum().backward()

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = set()
    for kernel, args, options in calls.launches:
        pairs = [*zip(kernel.params, args, strict=True)]
        constants = {p.name: x for p, x in pairs if p.is_constexpr or x is None}
        signature = {
            p.name: "constexpr" if p.name in constants else TYPES[getattr(x, "dtype", type(x))]
            for p, x in pairs
        }
        source = ASTSource(kernel, signature, constants)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), options)
        assert ".target sm_90" in binary.asm["ptx"] and binary.asm["cubin"].startswith(b"\x7fELF")
        built.add(kernel)
    files = Path(tiles.__file__).parent.glob("*.py")
    assert len(built) == sum(file.read_text().count("@tiles.kernel") for file in files)
