"""`reward=reasoning_gym`: the scorer that comes with each of reasoning-gym's generators."""

import functools
import inspect
import json
import re
import shlex
import sys
from typing import Any

from offbeat.rollout.api import Episode, Task, evaluator
from offbeat.rollout.data.reasoning_gym import FIXED_HASHES, generator, rescore, settings_of
from offbeat.rollout.sandboxes.client import Sandbox

# A call, in a scorer's source, that would run the answer as code.
_EVALUATION = re.compile(r"\b(eval|exec|parse_expr|sympify)\(")
# Answers that are harmless to evaluate: short arithmetic without powers, or lists of numbers.
_ARITHMETIC = re.compile(r"(?:[0-9\s.,+\-/()]|\*(?!\*)){0,1000}|[0-9\s,\-\[\]]{0,10000}")
_SCORING = """\
import json, random, sys, numpy, reasoning_gym
name, settings, index, answer = json.load(sys.stdin)
dataset = reasoning_gym.create_dataset(name, **settings)
random.seed(index), numpy.random.seed(index)
entry = dataset[index]
print("ready", flush=True)
print("", float(dataset.score_answer(answer, entry)))"""


@evaluator
def score(task: Task, episode: Episode, sandbox: Sandbox) -> float:
    """Scores a reply. If the scorer might run it as code, that happens in a sandbox."""
    from reasoning_gym.utils import extract_answer

    source, split, index = task["generator"]
    dataset, answer = generator(source, split), extract_answer(episode.reply)
    answer = episode.reply.strip() if answer is None else answer
    if _ARITHMETIC.fullmatch(answer) or not _evaluates_answers(dataset.__class__):
        return rescore(source, split, index, task["question"], answer)
    job = json.dumps([*settings_of(source, split), index, answer])
    result = sandbox.run(shlex.join([sys.executable, "-c", _SCORING]), env=FIXED_HASHES, stdin=job)
    if not result.stdout.startswith("ready"):
        raise RuntimeError(f"reasoning-gym can't start in the sandbox: {result.stderr[-2000:]}")
    try:
        value = float(result.stdout.split()[-1])
    except ValueError:
        return 0.0
    return value if result.exit_code == 0 and 0 <= value <= 1 else 0.0


@functools.cache
def _evaluates_answers(kind: Any) -> bool:
    """Whether a scorer may hand the answer to Python's `eval`, to sympy's, or to another scorer."""
    code = inspect.getsource(sys.modules[kind.score_answer.__module__])
    return kind.__name__ == "CompositeDataset" or bool(_EVALUATION.search(code))
