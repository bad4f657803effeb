"""The learner's side of a broadcast. One rank of each pipeline stage has a sender."""

import socket
from collections.abc import Iterable

import torch
from torch import Tensor

from offbeat.weight_sync.buckets import in_buckets
from offbeat.weight_sync.group import SyncGroup, connect_store, host_store


class Sender:
    def __init__(
        self, name: str, listener: socket.socket, size: int, backend: str, timeout_s: float
    ) -> None:
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self._server: object = host_store(listener, timeout_s)
        store = connect_store(self.address, timeout_s)
        self._connect = lambda: SyncGroup(name, store, 0, size, backend, timeout_s)
        self._group: SyncGroup | None = None

    def send(self, tensors: Iterable[tuple[str, Tensor]], bucket_elements: int) -> str | None:
        """Broadcast each bucket as one buffer of bytes. Gives the error, if the group broke.

        The group forms during the first call. An engine's NCCL may connect when it joins or at
        its first broadcast, and a sender that is already broadcasting meets it either way.
        """
        failure = None
        for bucket in in_buckets(tensors, Tensor.size, bucket_elements):
            if failure:
                continue  # the other ranks of the stage take part in gathering all the tensors
            parts = [tensor.flatten() for tensor in bucket.values()]
            buffer = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
            try:
                if self._server is None:
                    raise RuntimeError("the group was closed")
                self._group = self._group or self._connect()
                self._group.broadcast(buffer.view(torch.uint8))
            except RuntimeError as error:
                failure = str(error).partition("\n")[0] or repr(error)
        if failure:
            self.close()
        return failure

    def abort(self) -> None:
        """From any thread. Without its store, all who wait for the group to form give up."""
        self._server = None
        if self._group:
            self._group.abort()

    def close(self) -> None:
        self._server = None
        if self._group:
            self._group.close()
