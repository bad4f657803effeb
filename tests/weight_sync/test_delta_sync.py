"""Delta sync: the encoding under every layout, and whole runs."""

import math
import random

import pytest
import torch
from msgspec.structs import replace

from offbeat.rollout.engines.sglang_server.delta_loader import read_delta
from offbeat.trainer.megatron.weights.mapping import bind
from offbeat.trainer.megatron.weights.own_shard import OwnShard
from offbeat.trainer.model.architecture import read_architecture
from offbeat.trainer.model.checkpoint import tensor_shapes
from offbeat.weight_sync.transports.delta_writer import DeltaWriter
from tests.support.running import Run
from tests.support.servers import KEY, Server
from tests.support.tiny import make_model

DELTA = ("sync.transport=delta", "model.dtype=bf16", "train.lr=5e-6", "sync.verify_every=1")
# One of each layout: padded rows, grouped heads, a bias of them, columns, stripes, and unsplit.
KEYS = [
    "embedding.word_embeddings.weight",
    "decoder.layers.0.self_attention.linear_qkv.weight",
    "decoder.layers.0.self_attention.linear_qkv.bias",
    "decoder.layers.0.mlp.linear_fc2.weight",
    "decoder.layers.0.mlp.linear_fc1.weight",
    "decoder.final_layernorm.weight",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its larger tensors span several blocks of the encoding."""
    small = read_architecture(make_model(tmp_path_factory.mktemp("qwen2"), "qwen2"))
    return replace(small, vocab_size=5003, intermediate_size=4400)


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])


class Ranks:
    """Tensor-parallel ranks that hold random weights, and an engine's copy of those."""

    def __init__(self, model, tp, dtype):
        self.model, self.weights, self.shards = model, {}, [[] for _ in range(tp)]
        for binding in (bind(key, model) for key in KEYS):
            shapes = {name: tensor_shapes(model)[name] for name in binding.hf_names}
            self.weights |= {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
            size = tp if binding.is_split else 1
            for rank in range(size):
                tensor = self._cut(binding, (rank, size)).contiguous().clone()
                self.shards[rank].append(OwnShard(tensor, binding, shapes, model, (rank, size)))
        self.writers = [DeltaWriter(shards) for shards in self.shards]
        self.engine = {name: tensor.clone() for name, tensor in self.weights.items()}

    def _cut(self, binding, place):
        return binding.layout.shard([self.weights[n] for n in binding.hf_names], self.model, *place)

    def write(self, folder):
        folder.mkdir()
        for shard in (shard for shards in self.shards for shard in shards):
            shard.tensor.copy_(self._cut(shard.binding, shard.place))
        return [w.write(folder / f"{rank}.safetensors") for rank, w in enumerate(self.writers)]

    def assert_loads(self, folder):
        """The delta holds just the elements whose bits differ, and so makes the engine equal."""
        for name, shape, positions, values in read_delta(folder, torch.device("cpu")):
            held = self.engine[name]
            differing = (bits(held) != bits(self.weights[name])).flatten().nonzero().flatten()
            assert shape == list(held.shape) and torch.equal(positions.sort().values, differing)
            held.view(-1)[positions] = values
        assert all(torch.equal(bits(self.engine[n]), bits(w)) for n, w in self.weights.items())


@pytest.mark.parametrize("seed", range(12))
def test_a_delta_is_lossless_under_any_layout(model, seed, tmp_path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ranks = Ranks(model, (1, 2, 4)[seed % 3], (torch.bfloat16, torch.float32)[seed % 2])
    for step in range(4):
        for flat in (tensor.view(-1) for tensor in ranks.weights.values()):
            chosen = torch.rand(len(flat)) < rng.choice([0, 1e-5, 0.01, 0.1])
            bits(flat)[chosen & flat.isfinite()] ^= 1 << rng.randrange(7)
            for edge in (0, 2**15, 2**16 - 1, 2**16, -1):
                flat[edge % len(flat)] = rng.choice([0.0, -0.0, math.inf, 1e-40])
        assert None not in ranks.write(tmp_path / str(step))
        ranks.assert_loads(tmp_path / str(step))


@pytest.mark.parametrize("spoil", [torch.Tensor.neg_, lambda w: w.view(-1)[:1].fill_(math.nan)])
def test_a_dense_change_or_a_nan_gives_no_delta_and_becomes_the_base(model, spoil, tmp_path):
    ranks = Ranks(model, 1, torch.bfloat16)
    for name, tensor in ranks.weights.items():
        spoil(tensor)
        ranks.engine[name].copy_(tensor)
    assert ranks.write(tmp_path / "whole") == [None]
    ranks.weights["model.norm.weight"][3] += 1
    assert ranks.write(tmp_path / "next") != [None]
    ranks.assert_loads(tmp_path / "next")


def sync_shares(run, folder):
    """Each step's bytes, as a share of the model's in bfloat16."""
    whole = 2 * sum(map(math.prod, tensor_shapes(read_architecture(folder)).values()))
    return [line["sync/bytes"] / whole for line in run.metrics]


def test_engines_die_and_join_in_a_delta_run(tmp_path, tasks_file, warm):
    base = make_model(tmp_path / "base", "qwen3_moe", hidden_size=128)
    settings = (*DELTA, "parallel.tp=2", "parallel.ep=2", "train.steps=100000")
    with (
        Run(
            tmp_path, base, tasks_file, *settings, launcher=warm, env={"SGLANG_API_KEY": KEY}
        ) as run,
        Server(base, tmp_path / "server.log", None, 1, "--dtype", "bfloat16") as server,
    ):

        def latest_share():
            run.wait_for_step(len(run.metrics) + 3)
            return sync_shares(run, base)[-1]

        assert 0 < latest_share() < 0.3
        (run.dir / "engines.txt").write_text(server.url)
        run.wait_for_output("engine-1 has joined")
        assert latest_share() == 1  # the user's server gets everything, and ours a delta
        (run.dir / "engines.txt").write_text("")
        run.wait_for_output("has left")
        run.role("engine-0").kill()
        run.wait_for_output("engine-0 has joined")
        assert 0 < latest_share() < 0.3
    assert run.output.count("Replacing") == 1 and "differ" not in run.output
    assert all(line["mismatch/kl"] < 1e-2 for line in run.metrics)
    assert sum(line["grad_norm"] > 0.01 for line in run.metrics) > len(run.metrics) / 2


@pytest.mark.sglang
def test_real_sglang_takes_deltas_of_experts_and_latent_attention_at_tp2(
    tmp_path, tasks_file, sglang_python, warm
):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    yarn |= {"rope_theta": 5e4, "mscale": 1.0, "mscale_all_dim": 1.0}
    sizes = {"hidden_size": 256, "max_position_embeddings": 16}  # episodes need YaRN's stretch
    base = make_model(tmp_path / "base", "deepseek_v3", rope_parameters=yarn, **sizes)
    sglang = ("engine=sglang", f"engine.python={sglang_python}", "engine.tp=2")
    settings = (*DELTA, *sglang, "recovery.replacements=0")
    run = Run(tmp_path, base, tasks_file, *settings, launcher=warm).finish()
    first, *later = sync_shares(run, base)
    assert first >= 1 and all(0 < share < 0.3 for share in later)
    assert all(line["mismatch/kl"] < 1e-2 < line["grad_norm"] for line in run.metrics)
    assert "custom process group" not in (run.dir / "logs/engine-0.log").read_text()
