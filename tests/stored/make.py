"""Make the stored folders that test_stored.py opens, with a released version of offbeat.

    python -m tests.stored.make tests/stored/COMMIT.tar.xz

Run it in a checkout of the commit to release. The model and the data are generated. The commands
name their inputs by relative paths, so `run.dir` is the only absolute path in what they write.
"""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import offbeat
from tests.commands.serving.reference import ADAM, make_data
from tests.commands.serving.server import Server
from tests.support import warm
from tests.support.http_stand_ins import PaidModel, serving
from tests.support.tiny import make_model, make_scripted_model, write_tasks

PLACE = Path("/tmp/offbeat-stored")
REWARD = """def score(completion, task):
    return sum(character.islower() for character in completion) / max(1, len(completion))
"""
DOMAIN = """import offbeat


class Guess(offbeat.Adapter):
    def start(self, task):
        return f"Guess {task['id']}"

    def evaluate(self, task, path, action):
        score = float(action == "a")
        return offbeat.Feedback(f"score: {score}", score)
"""
JOB = [
    *("model.path=model", "data.train=tasks.jsonl", "reward=reward.py:score", "train.steps=4"),
    *("train.prompts_per_step=2", "train.lr=3e-3", "rollout.samples_per_prompt=4"),
    *("rollout.max_new_tokens=6", "checkpoint.every=2"),
]
RUNS = {
    "full": ["data.eval_fraction=0.2"],
    "lora": ["lora.rank=2", "staleness.max_lag=0"],
    "critic": ["method=ppo", "staleness.max_lag=0"],
}


def write_everything(launcher):
    def run(*arguments):
        done = subprocess.run([*launcher, *arguments], check=True, stdout=subprocess.PIPE)
        return done.stdout

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    make_model(Path("model"), num_hidden_layers=1, num_key_value_heads=1, **sizes)
    write_tasks(Path("tasks.jsonl"), 20)
    Path("reward.py").write_text(REWARD)
    for name, settings in RUNS.items():
        run("train", *JOB, *settings, f"run.dir={name}")

    with serving(PaidModel(lambda asked: "3")) as url:
        run(
            "eval",
            f"model.url={url}/v1",
            "model.path=paid",
            "data.eval=tasks.jsonl",
            "run.dir=eval",
        )

    Path("domain.py").write_text(DOMAIN)
    splits = {"train": "train", "eval.dev": "dev", "eval.test": "test"}
    for name in splits.values():
        rows = (json.dumps({"id": f"{name}-{n}"}) + "\n" for n in range(12))
        Path(f"{name}.jsonl").write_text("".join(rows))
    data = [f"data.{key}={name}.jsonl" for key, name in splits.items()]
    make_scripted_model(Path("guesser"), ["bca"])
    rounds = ["improve.adapter=domain.py:Guess", "improve.rounds=1", "improve.budget=36"]
    rounds += ["model.path=guesser", "train.lr=2e-2", "train.prompts_per_step=4"]
    rounds += ["rollout.max_new_tokens=4", "improve.guidance=0"]  # a world model takes 3 MB
    run("improve", *rounds, *data, "run.dir=improve")

    rows = (f"{('prove', 'greet')[n % 3 > 0]} w{n},{int(n % 3 > 0)},1\n" for n in range(60))
    Path("outcomes.csv").write_text("prompt,weak,strong\n" + "".join(rows))
    run("route", "fit", "outcomes.csv")
    calibrate = ["route", "calibrate", "text.router", "--share=0.3", "--prompts=outcomes.csv"]
    Path("calibrated.json").write_bytes(run(*calibrate, "--json"))

    with Server(PLACE, "model", launcher=launcher) as server:
        trainer = server.trainer(rank=2)
        for name in ("first", "second"):
            trainer.forward_backward(make_data("cross_entropy", 7), "cross_entropy")
            trainer.optim_step(ADAM)
            trainer.save_state(name).result()
            trainer.save_weights_external(name).result()


def main(target):
    PLACE.mkdir()
    try:
        os.chdir(PLACE)
        write_everything(warm.command())
        for status in PLACE.rglob("status.json"):
            status.write_text(json.dumps(json.loads(status.read_text()) | {"host": "localhost"}))
        pack(target)
    finally:
        shutil.rmtree(PLACE)


def pack(target):
    """Without the logs, and with nothing that names this machine or its users."""
    private = [json.dumps(socket.gethostname()), sys.prefix, str(Path(offbeat.__file__).parents[1])]
    with tarfile.open(target, "w:xz") as archive:
        for file in sorted(filter(Path.is_file, Path().rglob("*"))):
            if not {"logs", "scratch", ".lock", "__pycache__", "serve.txt"} & {*file.parts}:
                assert not [text for text in private if text.encode() in file.read_bytes()], file
                entry = tarfile.TarInfo(str(file))
                entry.size = file.stat().st_size
                archive.addfile(entry, io.BytesIO(file.read_bytes()))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
