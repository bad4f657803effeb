"""reasoning-gym's generators, as a source of rows and as their reward.

Some generators iterate over sets, so their tasks depend on Python's hash seed. Tasks are therefore
made, and made again for scoring, only in processes with PYTHONHASHSEED=0.
"""

import contextlib
import functools
import inspect
import json
import os
import random
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
import yaml

from offbeat.configs.errors import DataError
from offbeat.rollout.agents.api import Episode, Task, evaluator
from offbeat.rollout.agents.sandbox_client import Sandbox
from offbeat.rollout.data.files import Row
from offbeat.runtime.child_process import describe_exit, python_module

PREFIX = "reasoning-gym:"
MAX_SIZE = 1_000_000
FIXED_HASHES = {"PYTHONHASHSEED": "0"}
_SPLITS = {"train": {"size": 2000, "seed": 1 << 20}, "test": {"size": 200, "seed": 0}}
_INSTRUCTION = "\n\nPut your final answer between <answer> and </answer>."
_EVALUATION = re.compile(r"\b(eval|exec|parse_expr|sympify)\(")
_ARITHMETIC = re.compile(r"(?:[0-9\s.,+\-/()]|\*(?!\*)){0,1000}|[0-9\s,\-\[\]]{0,10000}")
_SCORING = """\
import json, random, sys, numpy, reasoning_gym
name, settings, index, answer = json.load(sys.stdin)
dataset = reasoning_gym.create_dataset(name, **settings)
random.seed(index), numpy.random.seed(index)
entry = dataset[index]
print("ready", flush=True)
print("", float(dataset.score_answer(answer, entry)))"""


def rows(source: str, split: str) -> Iterator[Row]:
    """Row i comes from seed + i, so the splits' seeds are far apart."""
    try:
        for index, (question, answer) in enumerate(_with_fixed_hashes(_entries, source, split)):
            yield {"question": question, "answer": answer, "generator": [source, split, index]}
    except Exception as error:  # generators raise what they like
        raise DataError(f"{source} can't be generated: {error}") from None


@evaluator
def score(task: Task, episode: Episode, sandbox: Sandbox) -> float:
    """The entry is made again, since scorers need its metadata with their own types."""
    from reasoning_gym.utils import extract_answer

    source, split, index = task["generator"]
    dataset, answer = _dataset(source, split), extract_answer(episode.reply)
    answer = episode.reply.strip() if answer is None else answer
    if _ARITHMETIC.fullmatch(answer) or not _evaluates_answers(dataset.__class__):
        (value,) = _with_fixed_hashes(_score, source, split, index, task["question"], answer)
        return value
    job = json.dumps([*_settings(source, split), index, answer])
    result = sandbox.run(shlex.join([sys.executable, "-c", _SCORING]), env=FIXED_HASHES, stdin=job)
    if not result.stdout.startswith("ready"):
        raise RuntimeError(f"reasoning-gym can't start in the sandbox: {result.stderr[-2000:]}")
    try:
        value = float(result.stdout.split()[-1])
    except ValueError:
        return 0.0
    return value if result.exit_code == 0 and 0 <= value <= 1 else 0.0


def _entries(source: str, split: str) -> Iterator[tuple[str, Any]]:
    if len(dataset := _dataset(source, split)) > MAX_SIZE:
        raise ValueError(f"size may be up to {MAX_SIZE:,}")
    for index in range(len(dataset)):
        entry = _entry(dataset, index)
        yield _question(entry), entry["answer"]


def _score(source: str, split: str, index: int, question: str, answer: str) -> Iterator[float]:
    entry = _entry(dataset := _dataset(source, split), index)
    if _question(entry) != question:
        raise DataError(
            f"{source} now gives another task as row {index + 1}, so it can't score it."
        )
    yield float(dataset.score_answer(answer, entry))


def _entry(dataset: Any, index: int) -> dict[str, Any]:
    random.seed(index)  # some generators draw from the global streams too
    np.random.seed(index)
    return dataset[index]


def _question(entry: dict[str, Any]) -> str:
    return entry["question"].rstrip() + _INSTRUCTION


def _with_fixed_hashes(function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    """What the function yields, from a new process unless this one has the fixed seed."""
    if not sys.flags.hash_randomization:
        yield from function(*arguments)
        return
    with subprocess.Popen(
        python_module(__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | FIXED_HASHES,
    ) as process:
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps([function.__name__, *arguments]).encode())
            process.stdin.close()
            for line in map(json.loads, process.stdout):
                if "error" in line:
                    raise RuntimeError(line["error"])
                yield line["value"]
            if code := process.wait():
                raise RuntimeError(f"reasoning-gym's process {describe_exit(code)}")
        finally:
            process.kill()


@functools.cache
def _evaluates_answers(kind: Any) -> bool:
    """Some scorers hand the answer to Python's `eval`, or to sympy's, or to another scorer."""
    code = inspect.getsource(sys.modules[kind.score_answer.__module__])
    return kind.__name__ == "CompositeDataset" or bool(_EVALUATION.search(code))


@functools.cache
def _dataset(source: str, split: str) -> Any:
    import reasoning_gym

    name, settings = _settings(source, split)
    return reasoning_gym.create_dataset(name, **settings)


def _settings(source: str, split: str) -> tuple[str, dict[str, Any]]:
    name, _, query = source.removeprefix(PREFIX).partition("?")
    pairs = parse_qsl(query.replace("+", "%2B"), strict_parsing=True)
    return name, _SPLITS[split] | {key: yaml.safe_load(value) for key, value in pairs}


def _main() -> None:
    name, *arguments = json.load(sys.stdin)
    functions: dict[str, Callable[..., Iterator[Any]]] = {"_entries": _entries, "_score": _score}
    # Generators may print. If the parent has gone, the next write ends this process.
    with contextlib.suppress(BrokenPipeError), os.fdopen(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)
        try:
            for value in functions[name](*arguments):
                print(json.dumps({"value": value}, default=str), file=results)
        except Exception as error:
            print(json.dumps({"error": str(error)}), file=results)


if __name__ == "__main__":
    _main()
