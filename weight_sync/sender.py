"""The learner's side of a broadcast. One rank of each pipeline stage has a sender."""

import math
import socket
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from offbeat.weight_sync.buckets import Bucket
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

    def send(self, tensors: Iterable[tuple[str, Tensor]], buckets: list[Bucket]) -> str | None:
        """Broadcast each bucket as one buffer of bytes. Gives the error, if the group broke.

        The group forms during the first call. An engine's NCCL may connect when it joins or at
        its first broadcast, and a sender that is already broadcasting meets it either way.
        """
        stream, failure = iter(tensors), None
        for bucket in buckets:
            buffer = _pack(stream, bucket)
            try:
                if self._server is None:
                    raise RuntimeError("the group was closed")
                self._group = self._group or self._connect()
                self._group.broadcast(buffer.view(torch.uint8))
            except RuntimeError as error:
                failure = str(error).partition("\n")[0] or repr(error)
                break
            del buffer  # before the next is filled
        for _ in stream:  # the other ranks of the stage take part in gathering all the tensors
            pass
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


def _pack(stream: Iterator[tuple[str, Tensor]], bucket: Bucket) -> Tensor:
    """Each tensor is copied as it comes, so only the buffer and one tensor are held."""
    buffer, start = None, 0
    for planned in bucket.shapes.items():
        name, tensor = next(stream, ("the end", torch.empty(0)))
        if (name, list(tensor.shape)) != planned or tensor.dtype != getattr(torch, bucket.dtype):
            raise ValueError(
                f"{name} is {tensor.dtype} {tensor.shape}, and the plan has {planned}."
            )
        if len(bucket.shapes) == 1:
            return tensor.contiguous().flatten()
        if buffer is None:
            buffer = tensor.new_empty(sum(map(math.prod, bucket.shapes.values())))
        buffer[start : start + tensor.numel()].view_as(tensor).copy_(tensor)
        start += tensor.numel()
        del tensor  # before the next is gathered
    assert buffer is not None
    return buffer
