"""The tree of an episode's tokens. It branches where an agent retries or edits its history."""

from dataclasses import dataclass

import numpy as np

from offbeat.rollout.engines.client import Completion
from offbeat.rollout.records import EXPERTS, NOT_ROUTED, Segment


@dataclass
class TreePrompt:
    """The prompt of a call: the tree's path up to `parent`, and then new tokens."""

    parent: int | None
    tokens: np.ndarray
    in_reasoning: bool = False
    opening: str = ""  # the start of the reply, which `tokens` end with


class TokenTree:
    """An episode's segments, to which each call adds its new prompt tokens and its sample."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._ends: list[int] = []  # the position after each segment

    def length(self, context: TreePrompt) -> int:
        return self._end(context.parent) + len(context.tokens)

    def ids(self, context: TreePrompt) -> list[int]:
        parts, index = [context.tokens], context.parent
        while index is not None:
            parts.append(self.segments[index].tokens)
            index = self.segments[index].parent
        return np.concatenate(parts[::-1]).tolist()

    def add(
        self, role: str, context: TreePrompt, sampled: Completion, kept: int
    ) -> tuple[int, int]:
        """Adds a call, and returns the segments that end after `kept` sampled tokens and after all.

        The context joins the tree only now, so a call that fails leaves no trace, and only once,
        so a retry shares it.
        """
        if sampled.experts is not None and context.parent is not None:
            # A sample's last token is routed only once it is an input.
            rows = self.segments[context.parent].arrays[EXPERTS]
            if (rows[-1] == NOT_ROUTED).all():
                rows[-1] = sampled.experts[self._end(context.parent) - 1]

        def append(parent: int | None, tokens: np.ndarray, **arrays: np.ndarray) -> int:
            if not len(tokens):
                assert parent is not None
                return parent
            start = self._end(parent)
            if sampled.experts is not None:
                arrays[EXPERTS] = sampled.experts[start : start + len(tokens)].copy()
            self.segments.append(Segment(parent, tokens, arrays, role))
            self._ends.append(start + len(tokens))
            return len(self.segments) - 1

        def append_sampled(parent: int, span: slice) -> int:
            arrays = {name: array[span] for name, array in sampled.arrays().items()}
            return append(parent, sampled.tokens[span], **arrays)

        asked = append(context.parent, context.tokens)
        context.parent, context.tokens = asked, context.tokens[:0]
        head = append_sampled(asked, slice(kept))
        return head, append_sampled(head, slice(kept, None))

    def _end(self, index: int | None) -> int:
        return 0 if index is None else self._ends[index]
