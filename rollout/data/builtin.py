"""The `builtin:` data sets, which are generated and need no download."""

import random
from collections.abc import Callable

from offbeat.rollout.data.files import Row


def _largest(split: str) -> list[Row]:
    """Pick the largest of three numbers. Guessing scores 1/3. The splits share no triple."""
    rng = random.Random(0)
    triples: dict[frozenset[int], list[int]] = {}
    while len(triples) < 2100:
        numbers = rng.sample(range(10, 100), 3)
        triples.setdefault(frozenset(numbers), numbers)
    question = "Which number is the largest: {}, {} or {}? Answer with the number only."
    rows = [{"prompt": question.format(*n), "answer": str(max(n))} for n in triples.values()]
    return rows[100:] if split == "train" else rows[:100]


BUILTIN_TASKS: dict[str, Callable[[str], list[Row]]] = {"largest": _largest}
