"""The index of the embedded engine's KV cache. Requests with a common prefix share its slots."""

from collections.abc import Iterable

Parent = int | tuple[str, str]  # a slot, or for a first token the adapter and the cache salt


class PrefixCache:
    """A trie with a node for each token. Nodes outlive their requests until room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._nodes: dict[tuple[Parent, int], int] = {}
        self._free: list[int] = []
        self._untouched = 0  # low slots go first, so that unused memory is never paged in

    @property
    def room(self) -> int:
        return self.capacity - self._untouched + len(self._free)

    def slot(self, parent: Parent, token: int) -> tuple[int, bool]:
        """The slot of `token` after `parent`, and whether it is new and so must be computed."""
        if (slot := self._nodes.get((parent, token))) is not None:
            return slot, False
        if not self._free:
            self._free.append(self._untouched)
            self._untouched += 1
        slot = self._nodes[parent, token] = self._free.pop()
        return slot, True

    def keep_only(self, paths: Iterable[list[int]]) -> None:
        """Frees all other slots. Paths start at a root, so no kept node loses its parent."""
        live = set().union(*paths)
        self._free += [slot for slot in self._nodes.values() if slot not in live]
        self._nodes = {key: slot for key, slot in self._nodes.items() if slot in live}
