"""reasoning-gym's task generators, as a source of rows, and the scorers of their tasks.

Some generators iterate over sets, so their tasks depend on Python's hash seed. Tasks are therefore
made, and made again for scoring, only in processes with PYTHONHASHSEED=0.
"""

import contextlib
import functools
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
import yaml

from offbeat.configs.errors import DataError
from offbeat.rollout.data.files import Row
from offbeat.runtime.child_process import describe_exit, python_module

PREFIX = "reasoning-gym:"
MAX_SIZE = 1_000_000
FIXED_HASHES = {"PYTHONHASHSEED": "0"}
_SPLITS = {"train": {"size": 2000, "seed": 1 << 20}, "test": {"size": 200, "seed": 0}}
_INSTRUCTION = "\n\nPut your final answer between <answer> and </answer>."


def rows(source: str, split: str) -> Iterator[Row]:
    """Generates a split's rows. Row i comes from seed + i, so the splits' seeds are far apart."""
    try:
        for index, (question, answer) in enumerate(_with_fixed_hashes(_entries, source, split)):
            yield {"question": question, "answer": answer, "generator": [source, split, index]}
    except Exception as error:  # generators raise what they like
        raise DataError(f"{source} can't be generated: {error}") from None


def rescore(source: str, split: str, index: int, question: str, answer: str) -> float:
    """Scores an answer. The task is generated again, since scorers need its typed metadata."""
    (value,) = _with_fixed_hashes(_score, source, split, index, question, answer)
    return value


def _entries(source: str, split: str) -> Iterator[tuple[str, Any]]:
    if len(dataset := generator(source, split)) > MAX_SIZE:
        raise ValueError(f"size may be up to {MAX_SIZE:,}")
    for index in range(len(dataset)):
        entry = _entry(dataset, index)
        yield _question(entry), entry["answer"]


def _score(source: str, split: str, index: int, question: str, answer: str) -> Iterator[float]:
    entry = _entry(dataset := generator(source, split), index)
    if _question(entry) != question:
        problem = f"{source} now gives another task as row {index + 1}"
        raise DataError(f"{problem}, so it can't score it.")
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
def generator(source: str, split: str) -> Any:
    import reasoning_gym

    name, settings = settings_of(source, split)
    return reasoning_gym.create_dataset(name, **settings)


def settings_of(source: str, split: str) -> tuple[str, dict[str, Any]]:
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
