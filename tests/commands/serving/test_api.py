"""One server, through the real SDK."""

import urllib.request

import numpy as np
import pyrage
import pytest
import tinker
import torch
from tinker.proto import tinker_public_pb2 as proto

from tests.commands.serving.reference import (
    ADAM,
    check_sampling,
    check_training,
    datum,
    make_data,
    weights_in,
)
from tests.support.references import with_adapter
from tests.support.running import assert_holds_no, wait_until
from tests.support.tiny import VOCAB_SIZE, load_reference

PROMPT = tinker.ModelInput.from_ints([5, 9, 33])
REFUSED = (tinker.RequestFailedError, tinker.APIStatusError)


def train(trainer, seed):
    trainer.forward_backward(make_data("ppo", seed), "ppo")
    return trainer.optim_step(ADAM)


def sample(sampler, count=1, **params):
    params = tinker.SamplingParams(**{"max_tokens": 8} | params)
    return sampler.sample(PROMPT, count, params).result().sequences


@pytest.mark.parametrize("parts", [{}, {"train_attn": False, "train_mlp": False}])
def test_losses_updates_and_samples_match_peft(server, model_dir, tmp_path, parts):
    trainer, reference = check_training(server, model_dir, tmp_path, **parts)
    check_sampling(trainer.save_weights_and_get_sampling_client().result(), reference.model)


def test_a_loop_of_sampling_and_training_raises_the_reward(server):
    trainer, rewards = server.trainer(rank=8), []
    for step in range(12):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        sequences = sample(sampler, 32, max_tokens=4, stop=[], seed=step)
        scores = np.array([np.mean(np.array(s.tokens) < 20) for s in sequences])
        data = [
            datum(
                [*PROMPT.to_ints(), *s.tokens[:-1]],
                target_tokens=[0, 0, *s.tokens],
                logprobs=np.float32([0, 0, *s.logprobs]),
                advantages=np.float32([0, 0, *[advantage] * 4]),
            )
            for s, advantage in zip(sequences, scores - scores.mean(), strict=True)
        ]
        trainer.forward_backward(data, "importance_sampling")
        trainer.optim_step(tinker.AdamParams(learning_rate=0.01))
        rewards.append(scores.mean())
    assert rewards[0] < 0.4 < 0.8 < rewards[-1]


def test_two_clients_at_once_end_with_the_weights_that_each_gets_alone(server, tmp_path):
    specs = [{"rank": 4, "seed": 1}, {"rank": 6, "seed": 2, "train_mlp": False}]
    together = [server.trainer(**spec) for spec in specs]
    for step in range(3):  # each step comes while the other client has a gradient waiting
        for index, trainer in enumerate(together):
            trainer.forward_backward(make_data("ppo", 10 * index + step), "ppo").result()
        for trainer in together:
            trainer.optim_step(ADAM)
    for index, spec in enumerate(specs):
        shared = weights_in(server.export(together[index], tmp_path / f"shared{index}"))
        alone = server.trainer(**spec)
        for step in range(3):
            train(alone, 10 * index + step)
        own = weights_in(server.export(alone, tmp_path / f"alone{index}"))
        torch.testing.assert_close(shared, own, atol=0, rtol=0)
    with pytest.raises(REFUSED, match=r"serve\.max_models=4"):
        server.trainer()


def test_a_new_model_waits_for_the_place_of_one_whose_session_has_ended(server):
    *_, last = (server.trainer() for _ in range(4))
    # Its first request never comes, so the model is still busy when its session ends.
    step = {"model_id": last.model_id, "seq_id": 2, "adam_params": {}}
    assert server.http("optim_step", step)[0] == 200
    assert server.http(f"sessions/{last.model_id.partition(':')[0]}/finish", {})[0] == 200
    assert train(server.trainer(), 0).result().metrics
    with pytest.raises(REFUSED, match=r"serve\.max_models=4"):
        server.trainer()


def test_a_sampler_keeps_its_weights_unless_it_is_inflight(server, model_dir, tmp_path):
    trainer = server.trainer()
    base = server.service().create_sampling_client(base_model=server.name).result()
    train(trainer, 0)
    early = with_adapter(model_dir, server.export(trainer, tmp_path / "early"))
    path = trainer.save_weights_for_sampler("early").result().path
    named = trainer.create_sampling_client(path).result()
    snapshot = trainer.save_weights_and_get_sampling_client().result()
    inflight = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    for seed in range(1, 8):  # more versions than an engine keeps loaded
        train(trainer, seed)
        sample(trainer.save_weights_and_get_sampling_client(kind="inflight").result())
    check_sampling(named, early)
    check_sampling(snapshot, early)
    check_sampling(inflight, with_adapter(model_dir, server.export(trainer, tmp_path / "late")))
    check_sampling(base, load_reference(model_dir))

    for _ in range(2):
        trainer.save_weights_and_get_sampling_client().result()
    with pytest.raises(REFUSED, match=r"serve\.max_snapshots=2"):
        sample(snapshot)
    server.rest.delete_checkpoint_from_tinker_path(path).result()
    with pytest.raises(REFUSED, match="Was it deleted"):
        sample(named)
    server.close_sessions()
    wait_until(lambda: not [*server.dir.glob("scratch/snapshot-*")], 30, "snapshots to go")


def test_options_of_sampling(server, model_dir):
    sampler = server.service().create_sampling_client(base_model=server.name).result()

    def tokens(count=1, **params):
        return [sequence.tokens for sequence in sample(sampler, count, **params)]

    first, second = tokens(2, seed=3, stop=[])
    assert first != second and tokens(2, seed=3, stop=[]) == [first, second]
    greedy = load_reference(model_dir).generate(torch.tensor([PROMPT.to_ints()]), max_new_tokens=8)
    expected = [greedy[0, 3:].tolist()]
    assert tokens(temperature=0) == tokens(top_k=1) == tokens(top_p=1e-6) == expected
    stop = next(token for token in first[1:] if 0 < token < 95)
    for stops in ([stop], chr(stop + 32)):  # the same token, by id and as text
        (stopped,) = sample(sampler, seed=3, stop=stops)
        assert (stopped.tokens, stopped.stop_reason) == (first[: first.index(stop) + 1], "stop")
    whole = sampler.compute_logprobs(PROMPT).result()
    assert sampler.compute_logprobs(PROMPT, 1).result() == [None, None, pytest.approx(whole[2])]


def test_checkpoints_are_listed_described_encrypted_and_deleted(server, tmp_path):
    trainer, rest = server.trainer(train_mlp=False, user_metadata={"lr": 0.5}), server.rest
    state = trainer.save_state("a", 7200, user_metadata={"k": "v"}).result().path
    with pytest.raises(REFUSED, match="exists already"):
        trainer.save_state("a").result()
    assert trainer.save_state("a", 7200, True, {"k": "w"}).result().path == state
    identity = pyrage.x25519.Identity.generate()
    sealed = trainer.save_weights_external("b", None, [str(identity.to_public())]).result().path
    external, training = rest.list_checkpoints(trainer.model_id).result().checkpoints
    assert (external.tinker_path, external.checkpoint_type) == (sealed, "external")
    assert training.user_metadata == {"k": "w"} and training.size_bytes > 0
    assert round((training.expires_at - training.time).total_seconds()) == 7200
    rest.set_checkpoint_ttl_from_tinker_path(state, None).result()
    assert rest.get_training_run(trainer.model_id).result().last_checkpoint.expires_at is None
    (run,) = rest.list_training_runs(1).result().training_runs
    assert (run.training_run_id, run.user_metadata) == (trainer.model_id, {"lr": "0.5"})
    assert rest.list_user_checkpoints(1, 1).result().checkpoints[0].tinker_path == state
    info = rest.get_weights_info_by_tinker_path(state).result()
    assert (info.lora_rank, info.train_attn, info.train_mlp) == (4, True, False)

    name = "adapter_model.safetensors"
    secret = (server.download(sealed, tmp_path / "sealed") / f"{name}.age").read_bytes()
    route = f"training_runs/{trainer.model_id}/checkpoints/weights/a/external_weights_urls"
    url = server.http(route)[1]["urls"][name]  # the SDK itself asks only for exports
    assert pyrage.decrypt(secret, [identity]) == urllib.request.urlopen(url).read()
    for forged in (url.replace(name, "checkpoint.json"), url.replace("until=", "until=9")):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(forged)

    for path in (state, sealed):
        rest.delete_checkpoint_from_tinker_path(path).result()
    assert not rest.list_checkpoints(trainer.model_id).result().checkpoints
    assert not [*server.dir.glob("saved/[ab]-*")]


def test_bad_input_fails_that_request_alone(server):
    trainer, service = server.trainer(), server.service()
    sampler = trainer.save_weights_and_get_sampling_client().result()
    good = make_data("cross_entropy", 0)
    before = trainer.forward(good, "cross_entropy").result().metrics
    exported = trainer.save_weights_for_sampler("plain").result().path

    def fit(tokens=(1, 2), targets=(2, 3), weights=(1, 1), **more):
        one = datum(tokens, target_tokens=targets, weights=np.float32(weights), **more)
        return trainer.forward_backward([*good, one], "cross_entropy")

    def draw(prompt=(1,), count=1, options=None, **params):
        params = tinker.SamplingParams(**{"max_tokens": 4} | params)
        return sampler.sample(tinker.ModelInput.from_ints(prompt), count, params, **options or {})

    create, rl = service.create_lora_training_client, make_data("ppo", 0)
    huge = datum(ones := np.ones(3_000_000, np.int64), target_tokens=ones)
    mistakes = {
        f"Datum 5: model_input holds the id {VOCAB_SIZE}": lambda: fit(tokens=(1, VOCAB_SIZE)),
        "target_tokens holds the id -1": lambda: fit(targets=(-1, 2)),
        r"weights has the shape \[3\]": lambda: fit(weights=(1, 1, 1)),
        "not finite": lambda: fit(weights=(1, np.nan)),
        "has 513 tokens": lambda: fit(*[[1] * 513] * 3),
        "loss_fn_inputs must be": lambda: fit(mask=np.float32([1, 1])),
        "over 32 MiB": lambda: trainer.forward_backward([huge], "cross_entropy"),
        "Use one of cross_entropy": lambda: trainer.forward_backward(rl, "stable_reinforce"),
        "needs a number as beta": lambda: trainer.forward_backward(rl, "dro"),
        "has no 'eps'": lambda: trainer.forward_backward(rl, "ppo", {"eps": 0.1}),
        "beta2 is 1.0": lambda: trainer.optim_step(tinker.AdamParams(beta2=1)),
        "Only AdamParams": lambda: trainer.optim_step(tinker.types.DimuonParams(learning_rate=1)),
        "'../up' is no name": lambda: trainer.save_state("../up"),
        "'/tmp/x' is no name": lambda: trainer.save_weights_for_sampler("/tmp/x"),
        "ttl_seconds": lambda: trainer.save_state("brief", 5),
        "public keys": lambda: trainer.save_weights_external("sealed", None, ["age1nope"]),
        "holds the id 10000000000000000000000": lambda: draw(prompt=[10**22]),
        "has 0 tokens": lambda: draw(prompt=[]),
        "leaves 491": lambda: draw(max_tokens=512),
        "num_samples": lambda: draw(count=10**6),
        "temperature": lambda: draw(temperature=-1),
        "stop holds the id 999": lambda: draw(stop=[999]),
        "topk_sample_logprobs is not": lambda: draw(options={"topk_sample_logprobs": 2}),
        "and not 'other'": lambda: create("other"),
        r"serve\.max_rank=32": lambda: create(server.name, rank=33),
        "'dimuon'": lambda: create(server.name, optimizer=tinker.types.DimuonOptimizerConfig()),
        "no checkpoint": lambda: service.create_training_client_from_state("tinker://a/weights/b"),
        "no optimizer": lambda: service.create_training_client_from_state_with_optimizer(exported),
        "is not served": lambda: server.rest.publish_checkpoint_from_tinker_path(exported),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(REFUSED, match=message):
            mistake().result(60)
    assert trainer.optim_step(tinker.AdamParams()).result().metrics["grad_norm"] == 0
    fit(weights=(3e38, 3e38)).result()
    with pytest.raises(REFUSED, match="gradient was not finite"):
        trainer.optim_step(ADAM).result()
    assert trainer.forward(good, "cross_entropy").result().metrics == before
    assert len(draw().result().sequences) == 1


def test_an_adapter_that_has_diverged_costs_no_engine(server):
    trainer, wild = server.trainer(), tinker.AdamParams(learning_rate=1e5, weight_decay=1e5)
    trainer.forward_backward(make_data("ppo", 0), "ppo")
    for _ in range(3):
        trainer.optim_step(wild)
    with pytest.raises(REFUSED, match="not finite"):
        sample(trainer.save_weights_and_get_sampling_client().result(), top_p=0.9)
    for _ in range(3):
        trainer.optim_step(wild)
    with pytest.raises(REFUSED, match="no longer finite"):
        trainer.save_state("wild").result()
    assert "Replacing" not in server.output


def test_a_batch_of_several_slices_gives_the_sum_of_its_parts(server):
    trainer, results = server.trainer(), []
    ids = np.arange(400) % VOCAB_SIZE
    data = [*make_data("cross_entropy", 0), datum(ids, target_tokens=ids, weights=np.ones(400))]
    for copies in (1, 80):
        batch = trainer.forward_backward(data * copies, "cross_entropy").result()
        step = trainer.optim_step(tinker.AdamParams(learning_rate=0)).result()
        assert len(batch.loss_fn_outputs) == len(data) * copies
        results.append([batch.metrics["loss:sum"] / copies, step.metrics["grad_norm"] / copies])
    assert results[1] == pytest.approx(results[0], rel=1e-3)


def test_requests_run_in_order_of_seq_id_and_a_repeat_runs_nothing(server):
    model_id = server.trainer().model_id

    def batch(seq_id):
        message = proto.ForwardBackwardRequest(
            model_id=model_id, seq_id=seq_id, loss_fn="cross_entropy"
        )
        one = message.data.add()
        one.model_input.add().encoded_text.tokens = np.int32([1]).tobytes()
        for name in ("target_tokens", "weights"):
            given = one.loss_fn_inputs[name]
            given.dtype, given.dense = proto.DTYPE_INT64, np.int64([2]).tobytes()
        return server.http("forward_backward", message.SerializeToString())

    def step(seq_id):
        body = {"model_id": model_id, "seq_id": seq_id, "adam_params": {"learning_rate": 0}}
        return {"request_id": server.http("optim_step", body)[1]["request_id"]}

    early = step(2)
    batch(1)
    assert batch(3) == batch(3)
    norms = [server.http("retrieve_future", f)[1]["metrics"] for f in (early, step(4), step(2))]
    assert norms[0] == norms[1] == norms[2] and norms[0]["grad_norm"] > 0


def test_every_route_needs_the_key_and_no_body_gives_a_5xx(server):
    from offbeat.serving.routes import archive, sampling, service, training

    assert server.url.startswith("http://127.0.0.1:") and server.key.startswith("tml-")
    bodies = [b"", b"[]", b"\xff\x00", b"[" * 100_000, b'{"model_id": 1}', b'{"a": "\\ud800"}']
    for route in (r for module in (archive, sampling, service, training) for r in module.routes):
        if route.handler is not archive.download:
            path = route.path.removeprefix("/api/v1/").format(id="a", kind="weights", name="b")
            assert server.http(path, b"{}", "tml-wrong", route.method)[0] == 401
            for body in bodies:
                assert server.http(path, body, method=route.method)[0] in (200, 400, 404), path
    assert_holds_no(server.key, server.dir)
