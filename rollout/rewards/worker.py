"""A process that runs one reward function, so that it can be killed at a deadline.

A synchronous function runs on the main thread, outside any event loop, so it may use signals and
`asyncio.run`. Calls of an async function run concurrently.
"""

import asyncio
import functools
import importlib
import inspect
import socket
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from offbeat.rollout.api import MAIN_ROLE, MARK
from offbeat.rollout.rewards.builtin import BUILTIN_REWARDS
from offbeat.rollout.rewards.protocol import RewardCall, RewardResult, to_result
from offbeat.rollout.sandboxes.client import AsyncSandbox, Sandbox
from offbeat.rollout.user_code.named_code import load_name
from offbeat.rollout.workers import process
from offbeat.rollout.workers.protocol import Calls, Hello, Results, WorkerSetup

_BATCH_S = 0.05  # after this long, a batch's remaining calls go to other workers

Scorer = Callable[[RewardCall], Any]


def load(setup: WorkerSetup) -> tuple[Scorer, Hello]:
    """Imports the reward. `Hello` tells the actor if it is async, and if it needs a sandbox."""
    if setup.name in BUILTIN_REWARDS:

        def builtin(call: RewardCall) -> bool:
            reply, matches = call.reply, BUILTIN_REWARDS[setup.name]
            return any(matches(reply, answer) for answer in call.task.answers)

        if setup.name == "math":  # a slow import, which must not count against a call's timeout
            importlib.import_module("offbeat.rollout.rewards.formulas")
        return builtin, Hello()

    function = load_name("reward", setup.name, setup.config, setup.copies)
    signature, is_async = inspect.signature(function), inspect.iscoroutinefunction(function)
    if (mark := getattr(function, MARK, None)) == "agent":
        raise TypeError("it is marked as an agent. Name it with agent=")
    is_evaluator = mark == "evaluator" or [*signature.parameters][:2] == ["task", "episode"]
    names = ("sandbox",) if is_evaluator else ("sandbox", "episode")
    wanted = [name for name in names if name in signature.parameters]
    try:
        signature.bind("", {}, **dict.fromkeys(wanted))
    except TypeError:
        raise TypeError(
            f"it takes {signature}. A reward must take (completion, task), and an evaluator "
            "(task, episode)"
        ) from None

    def user(call: RewardCall) -> Any:
        task, extra = process.users_task(call.task), dict[str, Any]()
        if call.sandbox and "sandbox" in wanted:
            extra["sandbox"] = (AsyncSandbox if is_async else Sandbox)(call.sandbox)
        if is_evaluator or "episode" in wanted:
            extra["episode"] = replace(
                call.episode,
                completion=call.completion,
                reply=call.reply,
                trajectories=call.episode.trajectories or {MAIN_ROLE: call.episode.transcript},
            )
        if is_evaluator:
            return function(task, extra.pop("episode"), **extra)
        return function(call.completion, task, **extra)

    if "sandbox" not in wanted:
        return user, Hello(is_async)
    return user, Hello(is_async, "rarely" if setup.name == "reasoning_gym" else "always")


def serve_plain(channel: socket.socket, scorer: Scorer) -> None:
    """Scores batches of calls with a synchronous reward, until the channel closes."""

    def score(call: RewardCall) -> RewardResult:
        try:
            value = scorer(call)
            return to_result(asyncio.run(value) if inspect.iscoroutine(value) else value)
        except (Exception, SystemExit):
            return RewardResult(failure=process.last_traceback())

    for request in process.messages(channel, Calls[RewardCall]):
        start, results = time.perf_counter(), []
        for call in request.calls:
            results.append(score(call))
            if time.perf_counter() - start > _BATCH_S:
                break
        process.send(channel, Results(request.number, results, time.perf_counter() - start))


async def score_async(scorer: Scorer, timeout_s: float, call: RewardCall) -> RewardResult:
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            return to_result(await scorer(call))
    except (Exception, SystemExit, asyncio.CancelledError):
        expired = deadline.expired()
        return RewardResult(failure=timed_out(timeout_s) if expired else process.last_traceback())


def timed_out(timeout_s: float) -> str:
    return f"the reward timed out after rollout.reward_timeout_s={timeout_s:g}"


if __name__ == "__main__":
    channel, setup, scorer, hello = process.start(load)
    if hello.is_async:
        score = functools.partial(score_async, scorer, setup.config.rollout.reward_timeout_s)
        asyncio.run(process.serve_together(channel, RewardCall, score))
    else:
        serve_plain(channel, scorer)
