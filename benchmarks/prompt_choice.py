"""Count the groups with equal rewards, with and without `method.filter.predicted_flat`.

SmolLM2-135M trains on a mix. Half is the quickstart's task, a quarter passes with any reply, and a
quarter asks for the product of two numbers of four digits. Further arguments are overrides.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from offbeat.rollout.data.builtin import BUILTIN_TASKS
from offbeat.rollout.rewards.builtin import number
from tests.support.running import OFFBEAT, Folder

JOB = ["recipe=quickstart", "data.eval=builtin:largest", "eval.at_start=false", "train.steps=20"]


def reward(completion, task):
    return task.get("kind") == "trivial" or number(completion, str(task["answer"]))


def mix(rng):
    for row in BUILTIN_TASKS["largest"]("train")[:500]:
        yield {"kind": "within reach", "prompt": row["prompt"], "answer": row["answer"]}
    for _ in range(250):
        a, b = (rng.randint(1000, 9999) for _ in range(2))
        yield {"kind": "trivial", "prompt": f"Say anything about {a} or {b}.", "answer": "0"}
        question = f"What is {a} times {b}? Answer with the number only."
        yield {"kind": "hopeless", "prompt": question, "answer": str(a * b)}


def main():
    rows = [row | {"id": n} for n, row in enumerate(mix(random.Random(0)))]
    with tempfile.TemporaryDirectory() as name:
        tasks = Path(name, "tasks.jsonl")
        tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
        for limit in ("null", "0.5"):
            run = Folder(Path(name, limit))
            own = [f"data.train={tasks}", f"reward={__file__}:reward", f"run.dir={run.dir}"]
            own += ["checkpoint.keep=0", f"method.filter.predicted_flat={limit}", *sys.argv[1:]]
            subprocess.run([*OFFBEAT, "train", *JOB, *own], stdout=sys.stderr, check=True)
            steps = (run.episodes(line["step"]) for line in run.metrics)
            groups = {(e["group_id"], int(e["task_id"])) for step in steps for e in step}
            kinds = Counter(rows[task]["kind"] for _, task in groups)
            print(
                f"predicted_flat={limit}: {sum(line['groups/flat'] for line in run.metrics)} of "
                f"{len(groups)} groups flat, held-out score {run.evals[-1]['score']:.2f}, "
                f"groups by kind {dict(kinds)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
