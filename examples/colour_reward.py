"""A reward for colours.csv: name the right colour, and then stop."""

import re


def reward(completion: str, task: dict, episode) -> dict[str, float]:
    words = re.findall(r"[a-z]+", completion.lower())
    return {
        "correct": float(task["colour"] in words),
        "brief": 0.5 * (episode.finish_reason == "stop") / max(1, len(words)),
    }
