"""Cuts a group down to the arrays that one learner rank reads, before it is sent there."""

from msgspec.structs import replace

from offbeat.rollout.records import ARRAY_TYPES, EXPERTS, EXPERTS_HASH, Group, Segment, experts_hash


def for_learner(group: Group, expert_layers: list[int] | None) -> Group:
    """The group without text, and with the expert choices of `expert_layers` only, if any."""

    def cut(segment: Segment) -> Segment:
        arrays = {name: segment.arrays[name] for name in ARRAY_TYPES if name in segment.arrays}
        if expert_layers is not None and EXPERTS in segment.arrays:
            arrays[EXPERTS] = segment.arrays[EXPERTS][:, expert_layers]
            arrays[EXPERTS_HASH] = experts_hash(segment.arrays)
        return replace(segment, arrays=arrays)

    episodes = [
        replace(episode, segments=[*map(cut, episode.segments)], text="", signals={}, view=None)
        for episode in group.episodes
    ]
    return Group(group.group_id, "", "", episodes, row=group.row)


def with_experts_hashed(group: Group) -> Group:
    """Hashes the routing records once, where `for_learner` would do so for every rank."""

    def hashed(segment: Segment) -> Segment:
        if EXPERTS not in segment.arrays:
            return segment
        arrays = segment.arrays | {EXPERTS_HASH: experts_hash(segment.arrays)}
        return replace(segment, arrays=arrays)

    episodes = [replace(e, segments=[*map(hashed, e.segments)]) for e in group.episodes]
    return replace(group, episodes=episodes)
