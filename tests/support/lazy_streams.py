"""A stand-in for CUDA's streams, in which a missing wait gives a wrong result.

An operator that writes in place is queued on the current stream. It runs only once the host waits
for something that depends on it, and independent work runs in a random order.
"""

import contextlib
import random

from torch.utils._python_dispatch import TorchDispatchMode


class _Work:
    def __init__(self, after, action=None):
        self.after, self.action = [work for work in after if work], action

    def run(self, rng):
        while self.after:
            self.after.pop(rng.randrange(len(self.after))).run(rng)
        action, self.action = self.action, None
        if action:
            action()


class _Stream:
    last = None

    def wait_stream(self, other):
        self.last = _Work([self.last, other.last])


class _Event:
    def __init__(self, rng):
        self._rng, self._work = rng, _Work([])

    def record(self, stream):
        self._work = _Work([stream.last])

    def synchronize(self):
        self._work.run(self._rng)


class LazyStreams(TorchDispatchMode):
    """It has the part of `torch.cuda`'s interface that orders work."""

    Stream = _Stream

    def __init__(self, seed):
        super().__init__()
        self._rng, self._stack, self._is_running = random.Random(seed), [_Stream()], False

    def Event(self):
        return _Event(self._rng)

    def current_stream(self):
        return self._stack[-1]

    @contextlib.contextmanager
    def stream(self, stream):
        self._stack.append(stream)
        yield
        self._stack.pop()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self._is_running or not func._schema.is_mutable:
            return func(*args, **(kwargs or {}))

        def action():
            self._is_running = True
            func(*args, **(kwargs or {}))
            self._is_running = False

        stream = self.current_stream()
        stream.last = _Work([stream.last], action)
        return args[0] if func._schema.returns else None
