"""Tiny groups of episodes, for tests of the parts that handle them."""

import numpy as np

from offbeat.rollout.records import Episode, Group, GroupSummary, Segment


def group(group_id, rewards):
    arrays = {
        "loss_mask": np.ones(2, bool),
        "logprobs": np.array([-0.1, -2.5], np.float32),
        "versions": np.zeros(2, np.int32),
    }
    segments = [
        Segment(None, np.array([1, 2], np.int32)),
        Segment(0, np.array([3, 4], np.int32), arrays),
    ]
    return Group(
        group_id, "task", "prompt", [Episode(segments, "text", "stop", float(r)) for r in rewards]
    )


def summary(rewards, failures=0):
    return GroupSummary.of(group(0, rewards), [f"cause {n}" for n in range(failures)])
