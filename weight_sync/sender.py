"""The learner's side of a broadcast. One rank of each pipeline stage has a sender."""

import socket
from collections.abc import Iterable

import torch
from torch import Tensor

from offbeat.weight_sync.buckets import in_buckets
from offbeat.weight_sync.group import SyncGroup, host_store


class Sender:
    def __init__(
        self, name: str, listener: socket.socket, size: int, backend: str, timeout_s: float
    ) -> None:
        self.address: tuple[str, int] = listener.getsockname()[:2]
        store = host_store(listener, timeout_s)
        self._connect = lambda: SyncGroup(name, store, 0, size, backend, timeout_s)
        self._group: SyncGroup | None = None

    def send(self, tensors: Iterable[tuple[str, Tensor]], bucket_elements: int) -> None:
        """Broadcast each bucket as one buffer of bytes.

        The group forms during the first call. An engine's NCCL may connect when it joins or at
        its first broadcast, and a sender that is already broadcasting meets it either way.
        """
        self._group = self._group or self._connect()
        for bucket in in_buckets(tensors, Tensor.size, bucket_elements):
            parts = [tensor.flatten() for tensor in bucket.values()]
            buffer = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
            self._group.broadcast(buffer.view(torch.uint8))

    def close(self) -> None:
        if self._group:
            self._group.close()
