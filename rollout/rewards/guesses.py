"""AEPO's reward: a reply lists several guesses, and scores more the sooner one is right."""

import json
import math
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from offbeat.rollout.rewards.protocol import RewardCall, RewardResult

MAX_GUESSES = 64
_FOR_FORMAT = 1.0


def read_guesses(reply: str) -> list[str]:
    """The first JSON list in a reply. Empty if there is none, or if it repeats a guess."""
    try:
        listed, _ = json.JSONDecoder().raw_decode(reply, reply.index("["))
        guesses = [item if isinstance(item, str) else json.dumps(item) for item in listed]
        "".join(guesses).encode()  # JSON can spell half a character, which no worker can be sent
    except (ValueError, RecursionError):
        return []
    is_distinct = len({guess.strip() for guess in guesses}) == len(guesses)
    return guesses if is_distinct and len(guesses) <= MAX_GUESSES else []


async def score_guesses(
    call: RewardCall, score: Callable[[RewardCall], Awaitable[RewardResult]]
) -> RewardResult:
    """Scores the list. A guess is right if `score`, the run's own reward, gives it over 0."""
    if not (guesses := read_guesses(call.reply)):
        return RewardResult(-1.0)
    for rank, guess in enumerate(guesses, 1):
        result = await score(replace(call, completion=guess, starts_in_reasoning=False))
        if result.failure is not None:
            return result
        if result.reward > 0:
            return RewardResult(_FOR_FORMAT + 1 / math.sqrt(len(guesses) * rank))
    return RewardResult(_FOR_FORMAT - 1 / len(guesses))
