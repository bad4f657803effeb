"""Broadcast a stream of tensors from one learner rank, with a bounded number of bytes in flight."""

import socket
from collections.abc import Iterable

import torch
from torch import Tensor

from offbeat.weight_sync.buckets import Bucket
from offbeat.weight_sync.transports.broadcast_group import SyncGroup, connect_store, host_store


class Sender:
    """Rank 0 of a sync group. It hosts the store at which the engines meet it."""

    def __init__(
        self, name: str, listener: socket.socket, size: int, backend: str, timeout_s: float
    ) -> None:
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self._server: object = host_store(listener, timeout_s)
        store = connect_store(self.address, timeout_s)
        self._connect = lambda: SyncGroup(name, store, 0, size, backend, timeout_s)
        self._group: SyncGroup | None = None

    def send(
        self, tensors: Iterable[tuple[str, Tensor]], buckets: list[Bucket], max_bytes: int
    ) -> str | None:
        """Broadcast each tensor from where it lies. Gives the error, if the group broke.

        Up to `max_bytes` are on their way while the next tensors are gathered.

        The group forms during the first call. An engine's NCCL may connect when it joins or at
        its first broadcast, and a sender that is already broadcasting meets it either way.
        """
        plan = (
            (n, shape, getattr(torch, b.dtype)) for b in buckets for n, shape in b.shapes.items()
        )
        failure = None
        # After a failure too, since the other ranks of the stage take part in gathering them all.
        for (name, tensor), planned in zip(tensors, plan, strict=True):
            if (name, list(tensor.shape), tensor.dtype) != planned:
                raise ValueError(f"{name} is {tensor.dtype} {tensor.shape}, and not {planned}.")
            failure = failure or self._advance(max_bytes - tensor.nbytes, tensor)
        return failure or self._advance(0)

    def abort(self) -> None:
        """Break off, from any thread. Without the store, all who wait for the group give up."""
        self._server = None
        if self._group:
            self._group.abort()

    def close(self) -> None:
        self._server = None
        if self._group:
            self._group.close()

    def _advance(self, pending_bytes: int, then: Tensor | None = None) -> str | None:
        try:
            if self._server is None:
                raise RuntimeError("the group was closed")
            self._group = self._group or self._connect()
            self._group.wait(pending_bytes)
            if then is not None:
                self._group.start_broadcast(then.contiguous())
        except RuntimeError as error:
            self.close()
            return str(error).partition("\n")[0] or repr(error)
        return None
