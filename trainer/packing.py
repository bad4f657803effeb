"""Pack sequences into microbatches. Within one, each distinct prefix is computed once.

Sorting puts sequences with a common prefix side by side, so a microbatch is a run of the sorted
list, and its prefix tree is laid out depth first. Plain packing is the same with nothing shared.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offbeat.rollout.records import Sequence

_BLOCK_TOKENS = 128  # shorter branches share an attention call, under a mask


@dataclass(frozen=True)
class Block:
    """One attention call, for the next `queries` rows of a pack."""

    queries: int
    keys: np.ndarray  # rows of the pack: the ancestors of the first query, then the queries
    visible: np.ndarray | None  # [queries, keys], or None if the queries are one causal chain


@dataclass(frozen=True)
class Pack:
    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    members: list[int]  # indices of the packed sequences
    paths: list[np.ndarray]  # for each member, the row of each of its input tokens
    branches: list[int]  # for each member, how many rows it added

    def blocks(self) -> Iterator[Block]:
        short: list[tuple[np.ndarray, int]] = []
        for path, added in zip(self.paths, self.branches, strict=True):
            if short and sum(count for _, count in short) + added > _BLOCK_TOKENS:
                yield _block(short)
                short = []
            if added:
                short.append((path, added))
        if short:
            yield _block(short)


def _block(branches: list[tuple[np.ndarray, int]]) -> Block:
    first_path, first_added = branches[0]
    if len(branches) == 1:
        return Block(first_added, first_path, None)
    # In depth-first order, the first branch's ancestors include all that later ones have outside.
    keys = np.concatenate([first_path, *(path[-added:] for path, added in branches[1:])])
    visible = [np.isin(keys, path) & (keys <= path[-added:, None]) for path, added in branches]
    return Block(sum(added for _, added in branches), keys, np.concatenate(visible))


def pack(sequences: list[Sequence], max_tokens: int, share: bool, min_packs: int = 1) -> list[Pack]:
    """The fewest packs that fit, but `min_packs` if possible, with the largest as small as can be.

    A sequence above `max_tokens` gets a pack of its own, and one with no loss is left out.
    """
    inputs = {}
    for index, sequence in enumerate(sequences):
        if len(scored := np.flatnonzero(sequence.arrays["loss_mask"])):
            inputs[index] = sequence.tokens[: scored[-1]]  # nothing later affects the loss
    order = sorted(inputs, key=lambda index: inputs[index].astype(">u4").tobytes())
    ordered = [inputs[index] for index in order]
    shared = [0] + [_common_prefix(a, b) * share for a, b in itertools.pairwise(ordered)]

    def cuts(capacity: int) -> list[int]:
        starts: list[int] = []
        used = 0
        for index, tokens in enumerate(ordered):
            added = len(tokens) - shared[index]
            used += added
            if not starts or (added and used > capacity):
                starts.append(index)
                used = len(tokens)
        return starts

    count = max(len(cuts(max_tokens)), min_packs)
    capacity = bisect.bisect_left(range(max_tokens), True, key=lambda n: len(cuts(n)) <= count)
    bounds = itertools.pairwise([*cuts(capacity), len(order)])
    return [_tree(order[a:b], ordered[a:b], [0, *shared[a + 1 : b]]) for a, b in bounds]


def _common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def _tree(members: list[int], inputs: list[np.ndarray], shared: list[int]) -> Pack:
    tokens, positions, paths = [], [], []
    path, rows = np.empty(0, np.int64), 0
    for ids, kept in zip(inputs, shared, strict=True):
        tokens.append(ids[kept:])
        positions.append(np.arange(kept, len(ids)))
        path = np.concatenate([path[:kept], rows + np.arange(len(ids) - kept)])
        paths.append(path)
        rows += len(ids) - kept
    branches = [len(branch) for branch in tokens]
    return Pack(np.concatenate(tokens), np.concatenate(positions), members, paths, branches)
