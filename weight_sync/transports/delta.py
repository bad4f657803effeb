"""Sync by writing only the elements that changed since the last version into the run folder."""

from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from offbeat.runtime.deadlines import all_within
from offbeat.runtime.files import writing
from offbeat.runtime.rpc import remote
from offbeat.weight_sync.live_engine import LiveEngine
from offbeat.weight_sync.rank_weights import RankWeights
from offbeat.weight_sync.transports.disk import DiskTransport
from offbeat.weight_sync.verification import Sent, Verify

if TYPE_CHECKING:
    from offbeat.weight_sync.transports.delta_writer import DeltaWriter


class DeltaTransport(DiskTransport):
    """Patches the engines that have the version before, and gives the others whole weights."""

    _base: int | None = None  # the version that the ranks have a copy of

    async def send(self, engines: list[LiveEngine], version: int, verify: Verify) -> list[Sent]:
        await self.aclose()
        whole, delta = self._folder / f"whole-{version}", self._folder / f"delta-{version}"
        patched, delta_bytes = [], None
        if self._base != version:
            base, self._base = self._base, None  # in case this breaks off
            delta_bytes = await self._write_delta(delta)
            self._base = version
            if base is not None and delta_bytes is not None:
                # An engine has a version only after a checked sync. Only ours have the loader.
                patched = [e for e in engines if e.version == base and e.is_managed]
        if patched == engines:
            sent = await self._weights.hash_weights(verify)
            sent[0] = replace(sent[0], size_bytes=delta_bytes or 0)
        else:
            sent = await self._weights.write(whole, verify)

        def load(engine: LiveEngine) -> Awaitable[None]:
            if engine in patched:
                return engine.client.load_delta(str(delta), version)
            return engine.client.load_folder(str(whole), version)

        await self._load(engines, load)
        return sent

    async def _write_delta(self, folder: Path) -> int | None:
        with writing(folder):
            folder.mkdir(parents=True)
        senders = (peer for stage in self._weights.senders(self._channel) for peer in stage)
        calls = {
            peer: peer.call(DeltaSender.write, f"{folder}/{number}.safetensors")
            for number, peer in enumerate(senders)
        }
        sizes = await all_within(self._weights.timeout_s, calls)
        return None if None in sizes else sum(filter(None, sizes))


class DeltaSender:
    """Compares one rank's weights with its copy of the last version."""

    def __init__(self, rank: RankWeights) -> None:
        self._rank = rank
        self._writer: DeltaWriter | None = None

    @remote
    async def write(self, path: str) -> int | None:
        """Write what changed since the last call. Gives its size, or None if no delta will do."""
        from offbeat.weight_sync.transports.delta_writer import DeltaWriter

        if self._writer:
            return await self._rank.in_sync_thread(self._writer.write, Path(path))
        self._writer = await self._rank.in_sync_thread(DeltaWriter, self._rank.weights.own_shards())
        return None
