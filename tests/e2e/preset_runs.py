"""Whole two-step runs of presets on tiny models. Their processes are forks of one start."""

import contextlib
import json
import math
from concurrent.futures import ThreadPoolExecutor

from offbeat.configs.presets import read_preset
from tests.support.plain import SGD
from tests.support.running import REWARDS, ROOT, Run
from tests.support.tiny import (
    make_model,
    make_scripted_model,
)

OWN = ROOT / "tests/support/own_code.py"
DOORS = (f"env={OWN}:Doors", "reward=env", "rollout.max_new_tokens=30")
OFTEN_FLAT = f"reward={REWARDS}:often_flat"
# Every run has these, for the detectors of failures.
SIGNS = (
    "grad_norm entropy length/mean length/truncated sampled/passed lag/mean "
    "mismatch/kl mismatch/squared mismatch/effective mismatch/outliers correction/gated"
)


def make_models(folder, model_dir):
    return {
        "experts": make_model(folder / "experts", "qwen3_moe"),
        "teacher": make_model(folder / "teacher", "qwen2", seed=1),
        "guessing": make_scripted_model(folder / "guessing", [['["'], "aB", ['","'], "cD", ['"]']]),
        "talking": make_scripted_model(folder / "talking", ["aBcD", "xyZ"]),
        None: model_dir,
    }


@contextlib.contextmanager
def preset_runs(folder, models, tasks_file, warm, session, test):
    """Gives a function from a preset's id to its finished run, at the default lag.

    The runs for the chosen cases of `test` start at once, two at a time, in the background.
    """
    rows = [{"prompt": f"Say {n}", "chosen": "yes", "rejected": f"no {n}"} for n in range(8)]
    (pairs := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    more = {
        "dapo_dynamic_sampling": [OFTEN_FLAT, "data.shuffle=false"],
        "grpo_replay_buffer": [OFTEN_FLAT, "data.shuffle=false"],
        "aepo": [f"model.path={models['guessing']}", f"reward={REWARDS}:lower_case"],
        "gfpo": ["rollout.samples_per_prompt=16"],
        "gdpo": [f"reward={REWARDS}:named"],
        "dpo": [f"data.train={pairs}"],
        "distill": [f"method.teacher.path={models['teacher']}"],
        "bema_ref": ["method.reference.every=1", "method.kl.coef=1"],
        "aent": ["method.entropy.coef=0.5"],
        "ppo": ["method.credit.lam=0.9", "method.critic.lr_factor=0.2"],
    }

    def run(id):
        needs = read_preset(id).about.needs
        model = models[{"agent": "talking", "experts": "experts"}.get(needs)]
        settings = [f"method={id}", *SGD, *(DOORS if needs == "agent" else ()), *more.get(id, ())]
        return Run(folder / id, model, tasks_file, *settings, launcher=warm).finish()

    chosen = [i.callspec.id for i in session.items if getattr(i, "function", None) is test]
    with ThreadPoolExecutor(2) as pool:
        started = {id: pool.submit(run, id) for id in chosen}
        yield lambda id: started[id].result() if id in started else run(id)
        pool.shutdown(cancel_futures=True)


def assert_trains(run, id):
    assert len(run.metrics) == 2 and run.checkpoints == [2]
    assert all(math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in run.metrics)
    assert all((line["lag/max"] or 0) <= 1 for line in run.metrics)
    if id not in ("sft", "dpo"):
        assert all(line[name] is not None for line in run.metrics for name in SIGNS.split())
        assert run.metrics[0]["mismatch/fresh_kl"] < 1e-9
