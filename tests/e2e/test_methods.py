"""Whole runs of the presets that wire a run's parts in a way of their own.

tests/trainer/objective/test_one_step.py makes a step of every preset, and test_supervised.py has
the runs of SFT and DPO.
"""

import json

import pytest
import torch

from tests.e2e.preset_runs import OFTEN_FLAT, OWN, assert_trains, make_models, preset_runs
from tests.support import plain
from tests.support.plain import SGD, assert_retrains
from tests.support.running import ROOT, Run, lags
from tests.support.servers import KEY, Server
from tests.support.tiny import (
    EOS,
    change,
    load_reference,
    make_model,
    make_tokenizer,
    write_tasks,
)

pytestmark = pytest.mark.slow

WIRINGS = {
    "ppo": "a critic",
    "distill": "a teacher",
    "bema_ref": "a reference",
    "echo": "an agent",
    "r3_rollout_routing_replay": "the engine's experts",
    "routing_replay": "the learner's experts",
    "dapo_dynamic_sampling": "a filter",
    "grpo_replay_buffer": "reuse of groups",
    "a2po": "a survey",
    "remax": "a greedy episode",
    "aent": "the controller's entropy coefficient",
    "aepo": "a reward for each guess",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, model_dir):
    return make_models(tmp_path_factory.mktemp("models"), model_dir)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models, tasks_file, warm, request):
    folder = tmp_path_factory.mktemp("runs")
    with preset_runs(folder, models, tasks_file, warm, request.session, test_trains) as run:
        yield run


@pytest.mark.parametrize("id", WIRINGS)
def test_trains(runs, id):
    assert_trains(runs(id), id)


def test_remax(runs, model_dir):
    model, tokenizer, episodes = (
        load_reference(model_dir),
        make_tokenizer(),
        runs("remax").episodes(1),
    )
    for episode in episodes[::4]:
        (sequence,) = episode["sequences"]
        prompt = torch.tensor([sequence["tokens"][: sequence["loss_mask"].index(1)]])
        mask = torch.ones_like(prompt)
        ids = model.generate(
            prompt, attention_mask=mask, max_new_tokens=12, do_sample=False, pad_token_id=EOS
        )
        text = tokenizer.decode(ids[0, prompt.shape[1] :], skip_special_tokens=True)
        assert episode["baseline"] == sum(map(str.islower, text)) / max(1, len(text))

    def loss(model, episodes):
        terms = [
            (e["baseline"] - e["reward"]) * plain.weights(lp := plain.scores(model, s), s) * lp
            for e in episodes
            for s in e["sequences"]
        ]
        return torch.cat(terms).mean()

    assert_retrains(runs("remax"), model_dir, loss)


def test_dapo_dynamic_sampling(runs):
    run = runs("dapo_dynamic_sampling")
    trained = {e["group_id"]: e["task_id"] for step in (1, 2) for e in run.episodes(step)}
    assert all(int(task_id[1:]) % 3 == 0 for task_id in trained.values())
    assert all(line["groups/trained"] >= 4 and not line["groups/flat"] for line in run.metrics)
    progress = json.loads((run.dir / "checkpoints/step-000002/progress.json").read_text())
    filtered = sum(line["groups/filtered"] for line in run.metrics)
    assert progress["ledger"]["admitted"] == len(trained) + filtered > 16
    assert any(line["sampled/reward"] < line["reward/mean"] for line in run.metrics)


def test_a_step_whose_groups_are_all_filtered_saves_and_says_so(tmp_path, model_dir, warm):
    rows = [{"prompt": f"Say {n}", "answer": int(n > 1)} for n in range(200)]
    (tasks := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ("method=dapo_dynamic_sampling", "method.filter.max_batches=2", "data.shuffle=false")
    run = Run(tmp_path, model_dir, tasks, *settings, OFTEN_FLAT, launcher=warm).finish(code=1)
    assert "method.filter refused all" in run.output and "for step 2" in run.output
    assert [line["groups/trained"] for line in run.metrics] == [2] and run.checkpoints == [1]


def test_grpo_replay_buffer(runs):
    run = runs("grpo_replay_buffer")
    assert [line["groups/reused"] for line in run.metrics] == [0, 2]
    again = [episode for episode in run.episodes(2) if episode in run.episodes(1)]
    assert {episode["task_id"] for episode in again} == {"t0", "t3"}
    assert {lag for episode in again for lag in lags(episode, 2)} == {1}


def test_r3_rollout_routing_replay(runs, model_dir, tasks_file, tmp_path, warm):
    assert runs("r3_rollout_routing_replay").metrics[0]["moe/replayed"] == 1
    dense = Run(tmp_path, model_dir, tasks_file, "method=r3_rollout_routing_replay", launcher=warm)
    assert "which has none" in dense.finish(code=2).output


def test_routing_replay(runs):
    """Only the second of two updates replays, and by then its router would choose otherwise."""
    run = runs("routing_replay")
    assert "experts" not in run.episodes(1)[0]["sequences"][0]
    assert all(
        0.3 < m["moe/replayed"] < 0.7 and 0 < m["moe/replay_changed"] < 0.5 for m in run.metrics
    )


def test_ppo_and_its_critic_match_transformers(runs, model_dir):
    body, head = load_reference(model_dir).model, torch.zeros(32, requires_grad=True)

    def loss(model, episodes):
        values, advantages, terms = [], [], []
        for episode in episodes:
            (sequence,) = episode["sequences"]
            hidden = body(torch.tensor([sequence["tokens"]])).last_hidden_state[0, :-1]
            values.append(mine := hidden[plain.mask_of(sequence)] @ head)
            errors = (torch.cat([mine[1:], torch.tensor([episode["reward"]])]) - mine).tolist()
            advantages += [
                sum(0.9**n * e for n, e in enumerate(errors[t:])) for t in range(len(mine))
            ]
            terms.append(plain.weights(lp := plain.scores(model, sequence), sequence) * lp)
        values, advantages = torch.cat(values), torch.tensor(advantages)
        errors = values - (values.detach() + advantages)
        critic_losses.append((errors.square() / 2).mean().item())
        plain.descend((errors.square() / 2).mean(), [*body.parameters(), head], 0.2 * plain.LR)
        return (-torch.cat(terms) * (advantages - advantages.mean()) / advantages.std()).mean()

    run, critic_losses = runs("ppo"), []
    assert_retrains(run, model_dir, loss)
    assert [line["critic/loss"] for line in run.metrics] == pytest.approx(critic_losses, rel=1e-4)
    assert run.metrics[1]["critic/value"] > 0.01 and run.metrics[1]["time/critic"] > 0


def test_bema_ref(runs, model_dir):
    start, reference = load_reference(model_dir), load_reference(model_dir)
    steps = []

    def loss(model, episodes):
        if steps:
            for ours, first, now in zip(
                *(m.parameters() for m in (reference, start, model)), strict=True
            ):
                ours.data = first.data + (11**-0.5 + 11**-0.2) * (now.data - first.data)
        steps.append(terms := [])
        for e in episodes:
            logprobs = plain.scores(model, s := e["sequences"][0])
            gap = plain.scores(reference, s).detach() - logprobs
            policy = -plain.advantage(e, episodes) * plain.weights(logprobs, s) * logprobs
            terms.append(policy + gap.exp() - 1 - gap)
        return torch.cat(terms).mean()

    assert_retrains(runs("bema_ref"), model_dir, loss)


def test_the_entropy_bonus_of_aent_matches_transformers(runs, model_dir):
    def loss(model, episodes):
        terms = []
        for e in episodes:
            logprobs = plain.scores(model, s := e["sequences"][0])
            kept = plain.distributions(model, s["tokens"])[plain.mask_of(s)].topk(101 - 40).values
            entropy = torch.distributions.Categorical(logits=kept).entropy()
            terms.append(
                -plain.advantage(e, episodes) * plain.weights(logprobs, s) * logprobs - entropy / 2
            )
        return torch.cat(terms).mean()

    assert_retrains(runs("aent"), model_dir, loss)


def test_the_observations_of_echo_match_transformers(runs, models):
    def loss(model, episodes):
        terms = []
        for e in episodes:
            (s,) = e["sequences"]
            every = plain.picked(plain.distributions(model, s["tokens"]), s["tokens"])
            own = every[mask := plain.mask_of(s)]
            policy = (-plain.advantage(e, episodes) * plain.weights(own, s) * own).mean()
            terms.append(policy - 0.05 * every[~mask & (mask.cumsum(0) > 0)].mean())
        return torch.stack(terms).mean()

    assert_retrains(runs("echo"), models["talking"], loss)


@pytest.mark.parametrize("top_k", [None, 5])
def test_distill(runs, models, tasks_file, tmp_path, warm, top_k):
    teacher = load_reference(models["teacher"]).requires_grad_(False)

    def loss(model, episodes):
        terms = []
        for s in (episode["sequences"][0] for episode in episodes):
            logprobs = plain.scores(model, s)
            if top_k:
                ours, theirs = (
                    plain.distributions(m, s["tokens"])[plain.mask_of(s)] for m in (model, teacher)
                )
                top, ids = theirs.topk(top_k)
                terms.append(
                    (top.softmax(-1) * (top.log_softmax(-1) - ours.gather(1, ids))).sum(-1)
                )
            else:
                gaps = logprobs.detach() - plain.scores(teacher, s)
                terms.append(gaps * plain.weights(logprobs, s) * logprobs)
        return torch.cat(terms).mean()

    if top_k:
        settings = (
            "method=distill",
            f"method.teacher={{path:{models['teacher']},top_k:5}}",
            "reward=none",
        )
        with Server(models["teacher"], tmp_path / "teacher.log") as server:
            settings += ("parallel.cp=2", f"method.teacher.url={server.url}")
            options = {"launcher": warm, "env": {"SGLANG_API_KEY": KEY}}
            run = Run(tmp_path, models[None], tasks_file, *SGD, *settings, **options).finish()
    else:
        run = runs("distill")
    assert_retrains(run, models[None], loss)
    assert run.metrics[0]["teacher/kl"] > 0


def test_a_teacher_with_another_tokenizer_is_refused(models, tasks_file, tmp_path, warm):
    settings = ("method=distill", f"method.teacher.path={tmp_path}/other")
    tokenizer = make_model(tmp_path / "other") / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"a"', '"á"'))
    run = Run(tmp_path, models[None], tasks_file, *settings, launcher=warm).finish(code=2)
    assert "needs the same tokenizer" in run.output


def test_functions_of_ones_own_get_rows_and_parameters(model_dir, tasks_file, tmp_path, warm):
    own = f"method.custom={{advantage:{OWN}:by_answer,loss:{OWN}:squared}}"
    settings = (*SGD, own, "method.custom.params={scale:0.2,power:2}", "parallel.dp=2")
    run = Run(tmp_path, model_dir, tasks_file, *settings, launcher=warm).finish()

    def loss(model, episodes):
        terms = []
        for e in episodes:
            lp = plain.scores(model, s := e["sequences"][0])
            advantages = (
                0.2 * (int(e["task_id"][1:]) % 3 - 1) * torch.arange(len(lp)) + 0.1 * lp.detach()
            )
            whole = plain.distributions(model, s["tokens"])[plain.mask_of(s)]
            penalty = lp.mean() ** 2 / 100 + 0.5 * (whole.exp() * whole).sum(1)
            terms.append(plain.weights(lp, s) * (-advantages * lp + penalty))
        return torch.cat(terms).mean()

    losses = assert_retrains(run, model_dir, loss)
    assert [line["loss"] for line in run.metrics] == pytest.approx(losses, abs=1e-5)
    assert run.metrics[0]["custom/group_size"] == 4
    example = ROOT / "examples/my_method.py"
    own = f"method.custom={{advantage:{example}:by_rank,loss:{example}:focal}}"
    replay = Run(
        tmp_path / "b", model_dir, tasks_file, own, f"data.replay={run.dir}", launcher=warm
    )
    assert 0 < replay.finish().metrics[0]["custom/doubt"] < 1


@pytest.mark.parametrize(
    "settings",
    [
        "method=[ppo,bema_ref,skywork_adaptive_entropy] method.reference.every=1 method.kl.coef=1 "
        "method.entropy.target=9 staleness.max_lag=0",
        "method=[ppo,kl_k3] lora.rank=2 method.kl.coef=1 staleness.max_lag=0",
        "method=spo staleness.max_lag=0",
        f"method=grpo_replay_buffer {OFTEN_FLAT}",
    ],
    ids=["critic-reference-entropy", "lora", "tracker", "store"],
)
def test_a_resumed_run_goes_on_as_an_unbroken_one(settings, model_dir, tmp_path, warm):
    tasks = write_tasks(tmp_path / "tasks.jsonl", 7)

    def run(name, *more):
        return Run(
            tmp_path / name, model_dir, tasks, *settings.split(), *more, launcher=warm
        ).finish()

    unbroken = run("unbroken", "train.steps=4")
    run("resumed", "train.steps=2")
    resumed = run("resumed", "train.steps=4", "parallel.pp=2")
    for ours, theirs in zip(resumed.metrics, unbroken.metrics, strict=True):
        names = [
            n
            for n in theirs
            if n.startswith(("loss", "grad", "critic", "entropy", "ref", "groups"))
        ]
        assert [ours[n] for n in names] == pytest.approx(
            [theirs[n] for n in names], rel=1e-2, abs=1e-5
        )
    if "lora" not in settings:
        want = change(unbroken.dir / "model", model_dir)
        assert (change(resumed.dir / "model", model_dir) - want).norm() < 1e-3 * want.norm()
