"""Load and check a run's training and evaluation tasks, and fix their order."""

import functools
import hashlib
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.schema import DataConfig
from offbeat.rollout.data.prompts import Prompter
from offbeat.rollout.data.sources import read_source, short_name
from offbeat.rollout.data.tasks import Task, header_test, make_task

MAX_ROWS = 20_000_000
_ENCODE_BATCH = 256


@dataclass(frozen=True)
class TaskLimits:
    context_tokens: int
    new_tokens: int  # the most that may be generated after a prompt
    vocab_size: int
    check: Callable[[Task], None]  # the reward's own test of a task
    new_tokens_key: str = "rollout.max_new_tokens"


@dataclass(frozen=True)
class Dataset:
    train: list[Task]
    eval_sets: dict[str, list[Task]]
    skipped: int  # rows over data.max_prompt_tokens
    unused_kwargs: list[str]  # of data.chat_template_kwargs
    longest_episode: int  # the most tokens that a prompt and its answer can have

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the training prompts and their order, which a task's position refers to."""
        digest = hashlib.sha256()
        for task in self.train:
            digest.update(json.dumps([task.task_id, task.messages], default=str).encode())
        return digest.hexdigest()


def load_dataset(config: DataConfig, prompter: Prompter, limits: TaskLimits) -> Dataset:
    skipped = longest = 0

    def load(sources: str | list[str], split: str) -> list[Task]:
        nonlocal skipped, longest
        tasks = _read([sources] if isinstance(sources, str) else sources, split, config)
        kept = list(_fitting(tasks, prompter, limits, config.max_prompt_tokens))
        if not kept:
            raise DataError(f"{sources} has no row within data.max_prompt_tokens.")
        skipped += len(tasks) - len(kept)
        longest = max(longest, *(tokens for _, tokens in kept))
        return [task for task, _ in kept]

    train = load(config.train or [], "train")
    eval_sets = {name: load(sources, "test") for name, sources in _eval_sources(config).items()}
    if config.eval_fraction:
        if "held_out" in eval_sets:
            raise ConfigError(
                "data.eval_fraction makes the set held_out. Rename that of data.eval."
            )
        train, eval_sets["held_out"] = _hold_out(train, config.eval_fraction)
    return Dataset(train, eval_sets, skipped, prompter.unused_kwargs, longest + limits.new_tokens)


def task_order(tasks: list[Task], seed: int, shuffle: bool) -> Callable[[int], Task]:
    """The task at each position of an endless order that has every task once an epoch."""

    @functools.lru_cache(maxsize=1)
    def epoch(number: int) -> list[Task]:
        return random.Random(f"{seed}/{number}").sample(tasks, len(tasks)) if shuffle else tasks

    return lambda position: epoch(position // len(tasks))[position % len(tasks)]


def _eval_sources(config: DataConfig) -> dict[str, str | list[str]]:
    if isinstance(config.eval, dict):
        return config.eval
    sources = [config.eval] if isinstance(config.eval, str) else config.eval or []
    names = [short_name(source) for source in sources]
    return dict(zip(names if len(set(names)) == len(names) else sources, sources, strict=True))


def _read(sources: list[str], split: str, config: DataConfig) -> list[Task]:
    tasks: list[Task] = []
    for source in sources:
        before = len(tasks)
        for place, row in read_source(source, split, header_test(config)):
            if len(tasks) == MAX_ROWS:
                raise DataError(f"{place} is past the limit of {MAX_ROWS:,} rows.")
            if any(value not in (None, "") for value in row.values()):
                tasks.append(make_task(place, row, len(tasks), config))
        if len(tasks) == before:
            raise DataError(f"{source} has no rows.")
    return tasks


def _fitting(
    tasks: list[Task], prompter: Prompter, limits: TaskLimits, max_prompt_tokens: int | None
) -> Iterator[tuple[Task, int]]:
    """The tasks to keep, each with its prompt's length."""
    room = limits.context_tokens - limits.new_tokens
    for start in range(0, len(tasks), _ENCODE_BATCH):
        batch = tasks[start : start + _ENCODE_BATCH]
        for task, ids in zip(batch, prompter.encode([*map(prompter.render, batch)]), strict=True):
            limits.check(task)
            if max_prompt_tokens is not None and len(ids) > max_prompt_tokens:
                continue
            if len(ids) > room:
                raise DataError(
                    f"{task.place}: the prompt's {len(ids)} tokens and {limits.new_tokens} new "
                    f"ones exceed the context of {limits.context_tokens}. Lower "
                    f"{limits.new_tokens_key}, or skip such rows with "
                    f"data.max_prompt_tokens={room}."
                )
            if not ids or max(ids) >= limits.vocab_size:  # such an id would kill an SGLang server
                raise DataError(
                    f"{task.place}: the prompt has no tokens, or one outside the model's "
                    f"vocabulary of {limits.vocab_size}. Is the tokenizer this model's?"
                )
            yield task, len(ids)


def _hold_out(tasks: list[Task], fraction: float) -> tuple[list[Task], list[Task]]:
    """Split by prompt, so that a repeated one can't leak, and the same way under every seed."""
    prompts = list(dict.fromkeys(repr(task.messages) for task in tasks))
    count = max(1, round(fraction * len(prompts)))
    if count >= len(prompts):
        raise DataError(f"data.eval_fraction={fraction} leaves no prompt to train on.")
    held = set(random.Random(0).sample(prompts, count))
    train = [task for task in tasks if repr(task.messages) not in held]
    return train, [task for task in tasks if repr(task.messages) in held]
