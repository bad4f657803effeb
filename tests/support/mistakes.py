"""Jobs with one planted mistake each, and the words in which `offbeat check` names its cause."""

import json
import shutil

from tests.support.published import CONFIGS
from tests.support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, write_tasks

USER_CODE = """
def right(completion, task): return float(completion == str(task["answer"]))
def compares_types(completion, task): return float(completion == task["answer"])
def upside_down(completion, task): return 1 - right(completion, task)
def misspelt(completion, task): return float(completion == str(task["anwser"]))
def forgets_to_return(completion, task): right(completion, task)
def needs_a_word(completion, task): return right(completion.split()[-1], task)
def hangs(completion, task):
    while True: pass
def solve(task, llm): return ""
"""
_ONLY_THE_LAST_IN_FULL = CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{{ '(earlier)' if loop.first and loop.length > 2 else m.content }}"
)
_NO_USER = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'user'")
_BIG = "model.path=qwen3-32b engine=sglang --gpu h100"

# Overrides of a sound job, which starts in the folder that `plant` has filled.
REFUSED = {
    "train.lrr=1e-5": "train.lrr is not a config key",
    "train.steps=ten": "train.steps",
    "method=[gspo,cispo]": "gspo",
    "data.train=taks.jsonl": "taks.jsonl",
    "data.train=torn.jsonl": "line 3",
    "data.prompt_key=question": "question",
    "data.train=no_answers.jsonl": "no_answers.jsonl",
    "reward=mine.py:rihgt": "rihgt",
    "reward=imports.py:right": "no_such_package",
    "reward=mine.py:misspelt": "KeyError: 'anwser'",
    "reward=mine.py:forgets_to_return": "None",
    "model.path=./no_weights": "safetensors",
    "rollout.max_new_tokens=4096": "leaves no room for a prompt",
    "train.recompute=0": "true or false, or a whole number at least 1, or one of auto, selective",
    "parallel.tp=3": "parallel.tp=3",
    "parallel.pp=8": "parallel.pp=8",
    "run.dir=tasks.jsonl/run": "tasks.jsonl",
    f"{_BIG} --gpus 8 parallel.tp=8 parallel.pp=2": "GPUs",
    f"{_BIG} --gpus 8 parallel.tp=2": "GB before activations, and has 8",
    f"{_BIG} --gpus 40 parallel.tp=8 parallel.pp=4 rollout.max_new_tokens=40000 engine.tp=2 "
    "train.recompute=false": "Set train.recompute=true",
    f"{_BIG} --gpus 24 parallel.tp=8 parallel.pp=2 train.recompute=true "
    "rollout.max_new_tokens=30000": "Raise engine.tp",
    "method=distill method.teacher.path=Qwen/Qwen3-235B-A22B --gpu h100 --gpus 3": "teacher has",
    "model.path=qwen3-32b checkpoint.keep=1000 run.dir=run": "lower checkpoint.keep",
}
WARNED = {
    "train.lr=0": "nothing is learnt",
    "model.path=qwen3-32b train.lr=1e-3": "train.lr=0.001 would likely wreck",
    "train.warmup_steps=500": "outlasts train.steps",
    "data.eval=tasks.jsonl": "its score is not held out",
    "data.train=columns.jsonl data.prompt_key=topic": "Is data.prompt_key the right column?",
    "data.train=columns.jsonl data.answer_key=level": "Is data.answer_key the right column?",
    "rollout.max_new_tokens=1": "is longer than rollout.max_new_tokens=1",
    "reward=mine.py:compares_types": "check its columns and types",
    "reward=mine.py:upside_down": "scores wrong answers above right ones",
    "reward=mine.py:needs_a_word": "fails on the reply ''",
    "reward=mine.py:hangs": "is slow or hangs",
    "model.path=base": "has no chat template",
    "model.path=rewrites agent=mine.py:solve reward=mine.py:right": "does not keep its prefix",
    "model.path=no_user": "drops the user message",
    "model.path=other_stop": "may run on to the length limit",
    "+data.chat_template_kwargs.thinks=true": "never uses thinks",
    "+data.chat_template_kwargs.think=true": "The model reasons before it answers",
    f"{_BIG} --gpus 32 parallel.tp=8 parallel.pp=2 parallel.dp=1 engine.count=2 engine.tp=2": (
        "12 GPUs stay idle"
    ),
}
SOUND = "model.path=model data.train=tasks.jsonl reward=number rollout.max_new_tokens=16"


def arguments(mistake):
    return ["check", *SOUND.split(), *mistake.split()]


def plant(folder):
    """The hub's cache that this makes is in FOLDER/hub."""
    model = make_model(folder / "model")
    rows = write_tasks(folder / "tasks.jsonl", 512).read_text().splitlines()
    (folder / "held_out.jsonl").write_text('{"prompt": "One?", "answer": 1}')
    (folder / "torn.jsonl").write_text("\n".join([*rows[:2], rows[2][:-5], *rows[3:]]))
    (folder / "no_answers.jsonl").write_text("\n".join(f'{{"prompt": "{n}"}}' for n in range(64)))
    wide = (json.loads(row) | {"topic": "sums", "level": 1} for row in rows)
    (folder / "columns.jsonl").write_text("\n".join(map(json.dumps, wide)))
    (folder / "mine.py").write_text(USER_CODE)
    (folder / "imports.py").write_text(f"import no_such_package\n{USER_CODE}")
    templates = {
        "base": None,
        "rewrites": _ONLY_THE_LAST_IN_FULL,
        "no_user": _NO_USER,
        "other_stop": CHAT_TEMPLATE.replace("<|end|>", "\n\n"),
    }
    for name, template in templates.items():
        (shutil.copytree(model, folder / name) / "chat_template.jinja").unlink()
        if template:
            (folder / name / "chat_template.jinja").write_text(template)
    (shutil.copytree(model, folder / "no_weights") / "model.safetensors").unlink()
    for name, config in {**CONFIGS, "qwen3-32b": CONFIGS["Qwen/Qwen3-32B"]}.items():
        _cache(folder / "hub", name, config)
    return folder


def _cache(hub, name, config):
    """A published config with the tiny tokenizer, where a download would have left them."""
    repository, revision = hub / f"models--{name.replace('/', '--')}", "0" * 40
    snapshot = repository / "snapshots" / revision
    make_tokenizer().save_pretrained(snapshot)
    (snapshot / "config.json").write_text(json.dumps(config))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
