import asyncio
import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp.test_utils import TestClient, TestServer
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from offbeat import ConfigError
from offbeat.configs.compose import compose
from offbeat.configs.rules import check_serve_rules
from offbeat.serving import batches, sampling
from offbeat.serving.errors import Refused
from offbeat.serving.futures import Order
from offbeat.serving.routes.app import make_app
from offbeat.serving.store import CheckpointStore, IndexEntry
from offbeat.serving.tenants import share_out
from offbeat.trainer.megatron.tenants.records import AdapterSpec, Datum


@pytest.mark.parametrize("seed", range(10))
def test_turns_come_one_at_a_time_in_order_and_pass_over_gaps(seed):
    rng, order, ran = random.Random(seed), Order(gap_s=0.02), []
    numbers = rng.sample(range(1, 30), 20)

    async def work(number):
        async with order.turn(number):
            ran.append(number)
            await asyncio.sleep(rng.random() / 500)
            assert ran[-1] == number

    async def main():
        await asyncio.gather(*map(work, numbers))
        with pytest.raises(Refused, match="too late"):
            await work(1)

    asyncio.run(main())
    assert ran == sorted(numbers) and order.is_idle


def test_replicas_get_all_data_in_order_and_about_evenly():
    rng = random.Random(0)
    for _ in range(200):
        data = [Datum(np.zeros(rng.randint(1, 50)), None, {}) for _ in range(rng.randint(1, 30))]
        shares = share_out(data, replicas := rng.randint(1, 8))
        assert len(shares) == replicas and [d for share in shares for d in share] == data
        sizes = [sum(len(d.tokens) for d in share) for share in shares]
        assert max(sizes) <= sum(sizes) / replicas + 50


def test_a_sparse_tensor_reads_as_its_dense_form_and_bad_indices_are_refused():
    def table(edges, columns):
        tensor = proto.Tensor(dtype=proto.DTYPE_FLOAT32, shape=[3, 2])
        csr = tensor.sparse_csr
        csr.values = np.float32([5, 6, 7]).tobytes()
        csr.crow_indices, csr.col_indices = (np.int64(x).tobytes() for x in (edges, columns))
        return batches._table(tensor, "weights", 3).tolist()

    assert table([0, 1, 1, 3], [1, 0, 1]) == [[0, 5], [0, 0], [6, 7]]
    for edges, columns in [([0, 2, 1, 3], [1, 0, 1]), ([0, 1, 1, 3], [1, 0, 2]), ([0, 3], [0] * 3)]:
        with pytest.raises(Refused, match="sparse indices"):
            table(edges, columns)


@pytest.mark.parametrize("top_k", [-1, 102])
def test_a_count_of_top_tokens_outside_the_vocabulary_is_refused(top_k):
    model_stand_in = SimpleNamespace(
        job=SimpleNamespace(architecture=SimpleNamespace(vocab_size=101)),
        sampling_context=8,
        check_input=lambda *_: None,
        check_ids=lambda *_: None,
    )
    request = types.SampleRequest(
        prompt=types.ModelInput.from_ints([1]),
        sampling_params=types.SamplingParams(),
        topk_prompt_logprobs=top_k,
    )
    with pytest.raises(Refused, match="from 0 to 101"):
        sampling.read_job(request, model_stand_in)


def test_a_body_that_is_not_in_its_encoding_is_a_bad_request():
    async def status():
        headers = {"X-API-Key": "key", "Content-Encoding": "gzip"}
        async with TestClient(TestServer(make_app(None, "key"))) as client:
            return (await client.post("/api/v1/create_session", data="{}", headers=headers)).status

    assert asyncio.run(status()) == 400


def test_the_index_outlasts_a_failed_overwrite_and_a_damaged_entry(tmp_path):
    said, now = [], datetime.now(UTC)

    def opened():
        return CheckpointStore(tmp_path / "saved", tmp_path / "scratch", said.append)

    async def save(store, name, content, expires_at=None):
        spec = AdapterSpec(1, 1.0, 0, [], True)
        entry = IndexEntry("m", "weights", name, spec, None, None, now, expires_at)
        async with store.saving(entry, overwrite=True) as folder:
            (folder / "file").write_text(content)

    async def main():
        for name in ("kept", "damaged"):
            await save(opened(), name, "first")
        await save(opened(), "expired", "first", now - timedelta(seconds=1))
        with pytest.raises(TypeError):
            await save(opened(), "kept", None)
        await opened().delete_expired()

    asyncio.run(main())
    next(tmp_path.glob("saved/damaged-*/checkpoint.json")).write_text("{")
    (saved,) = opened().all()
    assert [path.read_text() for path in saved.files()] == ["first"]
    assert saved.entry.name == "kept" and "damaged-" in said[0]
    assert len([*tmp_path.glob("saved/*")]) == 2 and not [*tmp_path.glob("scratch/*")]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.rank=0", "only adapters"),
        ("lora.targets=[q_proj]", "or none"),
        ("parallel.tp=2", "parallel.tp has no effect"),
        ("engine=sglang", "engine.kind has no effect"),
        ("rollout.temperature=0.7", "temperature 1"),
        ("method=ppo", "a critic"),
        ("method.entropy.coef=0.1", "probabilities of all tokens"),
        ("serve.port=1", "is for `offbeat serve`"),
    ],
)
def test_what_a_service_cannot_do_is_refused(setting, message):
    job = ["model.path=m", "data.train=d", "backend=tinker"]
    assert (compose(job).lora.rank, compose(job).train.lr) == (32, 1e-5)
    with pytest.raises(ConfigError, match=message):
        compose([*job, setting])


@pytest.mark.parametrize("setting", ["lora.rank=8", "backend=tinker", "engine.colocate=true"])
def test_what_a_server_cannot_do_is_refused(setting):
    with pytest.raises(ConfigError, match=setting.partition("=")[0]):
        check_serve_rules(compose(["model.path=m", setting], trains=False))
