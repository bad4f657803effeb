"""The controller's small parts."""

import asyncio
import random
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from offbeat import DataError, RunError
from offbeat.configs.compose import compose
from offbeat.configs.sections.data import DataConfig
from offbeat.configs.sections.train import TrainConfig
from offbeat.launch.control import recorder
from offbeat.launch.control.actors import FailureWatch
from offbeat.launch.control.batch import Batch, HeldGroup
from offbeat.launch.control.delivery import Delivery
from offbeat.launch.control.evaluation import pass_at, summarise
from offbeat.launch.control.learners import learning_rate
from offbeat.launch.control.sharding import deal
from offbeat.launch.fleet.members import LiveActor
from offbeat.launch.monitor.display import Display
from offbeat.launch.monitor.timeline import Timeline
from offbeat.launch.roles.actor import ActorService
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.launch.storage.trace import Trace
from offbeat.rollout import episode_log
from offbeat.rollout.data.dataset import TaskLimits, load_dataset
from offbeat.rollout.data.tasks import DataTask
from offbeat.rollout.engines.client import new_session
from offbeat.rollout.engines.pool import EnginePool
from offbeat.rollout.records import Episode, Group, GroupSummary, Segment
from offbeat.runtime import network, rpc
from offbeat.runtime.deadlines import all_within
from offbeat.runtime.files import read_lines
from offbeat.runtime.process_handle import ProcessHandle
from offbeat.trainer.samples import UpdateStats
from offbeat.weight_sync.checksums import Checksums
from offbeat.weight_sync.engine_layout import EngineLayout, EngineModelInfo


def group(group_id, rewards):
    arrays = {
        "loss_mask": np.ones(2, bool),
        "logprobs": np.array([-0.1, -2.5], np.float32),
        "versions": np.zeros(2, np.int32),
    }
    segments = [
        Segment(None, np.array([1, 2], np.int32)),
        Segment(0, np.array([3, 4], np.int32), arrays),
    ]
    return Group(
        group_id, "task", "prompt", [Episode(segments, "text", "stop", float(r)) for r in rewards]
    )


def summary(rewards, failures=0):
    return GroupSummary.of(group(0, rewards), [f"cause {n}" for n in range(failures)])


def test_the_pool_balances_keeps_its_cap_and_serves_in_order():
    async def run(rng):
        pool, started = EnginePool(max_episodes=8), []
        pool.use(range(3))

        async def use(index, episodes):
            async with pool.reserve(episodes) as engine:
                started.append((index, engine))
                assert pool.loads[engine] <= max(8, episodes)
                for _ in range(rng.randrange(1, 10)):
                    await asyncio.sleep(0)

        users = [asyncio.create_task(use(index, rng.choice([1, 4, 20]))) for index in range(40)]
        await asyncio.sleep(0)
        users.pop(rng.randrange(10, 40)).cancel()
        await asyncio.gather(*users)
        assert [engine for _, engine in started[:3]] == [0, 1, 2]
        assert started == sorted(started) and not any(pool.loads.values())

    for seed in range(100):
        asyncio.run(run(random.Random(seed)))


def test_only_a_high_recent_failure_rate_stops_a_run():
    watch = FailureWatch(compose(["recipe=quickstart"]))
    for number in range(0, 100, 4):  # every fourth group fails, and does so at once
        watch.add(number, summary([], failures=8))
    for number in range(100):
        if number % 4:
            watch.add(number, summary([1.0] * 8))
    with pytest.raises(RunError, match=r"of the last 128 episodes failed.*cause 0"):
        for number in range(100, 109):
            watch.add(number, summary([], failures=8))


def test_a_stuck_learner_rank_is_named():
    peers = [rpc.Peer(None, rpc.Address(f"learner-{n}", "here", ""), "") for n in range(2)]

    async def run():
        await all_within(0.5, {peers[0]: asyncio.sleep(0), peers[1]: asyncio.Event().wait()})

    with pytest.raises(RunError, match=r"^learner-1 on here did not finish within run.timeout_s"):
        asyncio.run(run())


def test_an_evaluation_weighs_prompts_equally_and_counts_failures_against_it():
    groups = [summary([1.0, 0, 0, 0]), summary([1.0, 1], failures=2), summary([], failures=4)]
    result = summarise(groups, samples=4, pass_reward=1)
    assert (result["score"], result["pass@2"], result["pass@4"]) == pytest.approx(
        (3 / 12, (1 / 2 + 5 / 6) / 3, 2 / 3)
    )
    assert (result["episodes"], result["episodes/failed"]) == (6, 6)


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


def test_dealing_balances_replicas_and_changes_no_minibatch_or_denominator():
    config = compose(["recipe=quickstart", "train.minibatches=3"])
    actor = LiveActor(ProcessHandle("actor-0"), rpc.Peer(None, rpc.Address("actor-0", "", ""), ""))
    for seed in range(100):
        rng = random.Random(seed)
        rewards = [rng.choices([0.0, 1], k=rng.randint(2, 9)) for _ in range(rng.randint(0, 20))]
        groups = [
            HeldGroup(actor, GroupSummary.of(group(*pair), [])) for pair in enumerate(rewards)
        ]
        shares = deal(groups, config, replicas=rng.randint(1, 5))
        for first, orders in enumerate(zip(*shares, strict=True)):
            members = range(first, len(groups), 3)
            flat = [id for id in members if len(set(rewards[id])) == 1]
            dealt = [[order.group_id for order in share.groups] for share in orders]
            assert sorted(sum(dealt, flat)) == [*members]
            assert sum(o.skipped_tokens for o in orders) == sum(2 * len(rewards[id]) for id in flat)
            loads = [sum(groups[id].tokens for id in share) for share in dealt]
            assert max(loads) - min(loads) <= 9 * 4


def test_masking_keeps_the_newer_tokens_of_an_episode_and_reads_back(tmp_path):
    late = Group(0, "task", "prompt", group(0, [0.0]).episodes + group(0, [1.0]).episodes)
    for episode, versions in zip(late.episodes, ([1, 2], [2, 3]), strict=True):
        episode.segments[1].arrays["versions"][:] = versions
    episode_log.step_file(tmp_path, 1).write_bytes(episode_log.to_lines(late.masked_before(3)))
    for masked in (late.masked_before(3), *episode_log.read_step(tmp_path, 1, vocab_size=5)):
        held = HeldGroup(None, GroupSummary.of(masked, []))
        counts = [(e.tokens, e.sampled_tokens, e.masked_tokens) for e in held.summary.episodes]
        assert counts == [(4, 2, 2), (4, 2, 1)]
        assert (held.trained_tokens, Batch(5, [held]).max_lag) == (1, 1)
        assert next(masked.episodes[1].sequences()).trained("logprobs").tolist() == [-2.5]


@pytest.mark.parametrize(
    ("record", "room", "recorded"),
    [("sample", 300, [0]), ("sample", 9, [0]), ("all", 300, [0, 1, 3])],
)
def test_recording_through_a_real_actor_service(tmp_path, monkeypatch, record, room, recorded):
    monkeypatch.setattr(recorder, "SAMPLE_BYTES", room)
    groups = [group(0, [0.0, 1]), group(1, [1.0, 1]), group(2, [1.0]), group(3, [0.5, 1])]
    folder = RunFolder(tmp_path)
    folder.create()

    async def run():
        service, listener = ActorService("token"), network.listen(network.LOOPBACK)
        summaries = service._hold([(held, GroupSummary.of(held, [])) for held in groups])
        address = rpc.Address("actor-0", "here", network.url_of(listener))
        server = await rpc.serve(service, listener, "token")
        async with service.session, new_session() as session:
            with pytest.raises(RunError, match="HTTP 401"):
                await rpc.Peer(session, address, "guess").call(ActorService.fetch, [0], None)
            actor = LiveActor(ProcessHandle("actor-0"), rpc.Peer(session, address, "token"))
            batch = Batch(1, [HeldGroup(actor, summary) for summary in summaries])
            config = compose(["recipe=quickstart", f"run.record={record}"])
            writer = recorder.Recorder(config, folder, Display(sys.stdout), Timeline(Trace(None)))
            for part in (batch.groups[:2], batch.groups[2:]):
                assert await writer.collect(Batch(1, part))
            await Delivery(config, Mock(), writer).release(batch.groups)
            writer.step(batch, UpdateStats({}, [float("nan")]))
        await server.cleanup()
        assert not service._held

    asyncio.run(run())
    (line,) = read_lines(folder.metrics)
    assert (line["groups/recorded"], line["groups/failed"], line["grad_norm"]) == (
        len(recorded),
        1,
        None,
    )
    read = episode_log.read_step(folder.episodes, 1, vocab_size=5)
    assert [*map(episode_log.to_lines, read)] == [episode_log.to_lines(groups[n]) for n in recorded]
    assert episode_log.step_file(folder.episodes, 1).stat().st_size <= 2 * room
    with pytest.raises(DataError, match=r"step-000001.*jsonl.*, line 1: a token is outside"):
        episode_log.read_step(folder.episodes, 1, vocab_size=4)


def test_onednn_products_match_and_leave_other_types_alone():
    code = """
import torch
from offbeat.runtime.cpu_tuning import multiply_with_onednn
multiply_with_onednn()
for rows in (0, 1, 70):
    a, b = torch.randn(rows, 300), torch.randn(300, 400)
    for x in (a, a.T.contiguous().T, a[:1].expand(rows, -1) if rows else a):
        for y in (b, b.T.contiguous().T, b.repeat(1, 2)[:, ::2]):
            assert torch.allclose(x @ y, (x.double() @ y.double()).float(), atol=1e-3)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_learning_rate_schedules():
    def rates(**settings):
        return [learning_rate(TrainConfig(steps=6, lr=1, **settings), s) for s in range(1, 7)]

    assert rates() == [1] * 6
    assert rates(warmup_steps=2, schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(schedule="cosine")[::3] == pytest.approx([1, 0.5])


def test_pass_at_k():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert pass_at(2, 4, 0) == 0
    assert pass_at(2, 5, 2) == pytest.approx(0.7)


@pytest.mark.parametrize(
    "settings", [{}, {"prompt_template": "{prompt}"}, {"prompt_template": "{id}"}]
)
def test_tasks_from_a_table_with_semicolons_reach_the_actors(tmp_path, settings):
    (path := tmp_path / "tasks.csv").write_text("id;prompt;answer;sandbox_image\na;Hi, you;1,5;b")
    tasks = load_dataset(DataConfig(str(path), **settings), None, TaskLimits(9, 1, 9, bool)).train
    assert rpc.decoder(list[DataTask])(rpc.encode(tasks)) == tasks


def test_values_of_any_type_in_a_config_reach_the_roles():
    free = ("data.chat_template_kwargs", "harness.env_args", "method.custom.params")
    settings = [f"{key}={{a:false,b:[0.5,x],c:{{d:null}}}}" for key in free]
    config = compose(["recipe=quickstart", "env=skyrl", "method.custom.loss=a.py:f", *settings])
    assert rpc.decoder(type(config))(rpc.encode(config)) == config
