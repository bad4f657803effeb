"""A broadcast group between one learner rank and all engine ranks.

It has its own store and is unknown to torch's default group, so that it can fail or be closed
without harm to Megatron's groups. The store prefixes are those that SGLang's side uses.
"""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def host_store(listener: socket.socket, timeout_s: float) -> dist.TCPStore:
    """A store on a bound socket. Left to itself, torch would listen on every interface."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(address: tuple[str, int], timeout_s: float) -> dist.TCPStore:
    return dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout_s))


class SyncGroup:
    """Rank 0 sends. With gloo, construction blocks until all ranks have joined."""

    def __init__(
        self, name: str, store: dist.Store, rank: int, size: int, backend: str, timeout_s: float
    ) -> None:
        self._timeout = timedelta(seconds=timeout_s)
        self._store = store  # the server lives as long as this object
        for prefix in (name, f"{name}/", "cuda/" if backend == "nccl" else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        self._backend: Any
        if backend == "nccl":
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            options.group_name = name
            self._backend = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._backend = dist.ProcessGroupGloo(store, rank, size, self._timeout)

    def broadcast(self, buffer: torch.Tensor) -> None:
        # With a timeout, NCCL's wait blocks the host as gloo's does, so errors surface here.
        self._backend.broadcast([buffer], dist.BroadcastOptions()).wait(self._timeout)

    def close(self) -> None:
        self._backend.abort()
