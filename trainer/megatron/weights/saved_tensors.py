"""Read any box of a tensor from a torch distributed checkpoint, and no other values.

torch's own reader loads all of each stored chunk that a request touches. A chunk is a `torch.save`
archive, whose one storage is not compressed, so its rows can be read in place. They are checked
against the archive's CRC-32, also where several ranks each read a part.
"""

import contextlib
import functools
import io
import math
import operator
import os
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

_ZIP_ENTRY = struct.Struct("<4s22xHH")  # a signature, and the lengths of two fields that follow
_ZEROS = memoryview(bytes(1 << 20))


class UnreadableCheckpoint(Exception):
    """A checkpoint is missing, damaged, or of another model. The message gives the cause."""


def first_cause(error: BaseException) -> str:
    """An error's cause in one line. torch's own message holds a traceback for each rank."""
    if isinstance(error, dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))
    return str(getattr(error, "strerror", None) or error).partition("\n")[0] or repr(error)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # damage can show as any type
        raise UnreadableCheckpoint(first_cause(error)) from None


class ChunkPart(NamedTuple):
    """A box that was read of a stored chunk. The CRC-32 of a chunk is the XOR of its parts'."""

    chunk: tuple[str, str, int]  # the tensor's key, and the chunk's file and place in that
    chunk_bytes: int
    chunk_crc: int
    first_byte: int
    nbytes: int
    crc: int


def check_parts(parts: Iterable[ChunkPart]) -> None:
    """Check each chunk that these parts cover. Two ranks may have read the same part."""
    by_chunk = defaultdict(set)
    for part in parts:
        by_chunk[part.chunk, part.chunk_bytes, part.chunk_crc].add(part)
    for ((key, file, _), nbytes, stored), own in by_chunk.items():
        crc = functools.reduce(operator.xor, (part.crc for part in own))
        # torch can be told to compute no CRC, and then stores 0.
        if sum(part.nbytes for part in own) == nbytes and stored not in (crc, 0):
            raise UnreadableCheckpoint(f"{key} in {file} is damaged: its checksum is wrong")


class SavedTensors:
    """The index of a checkpoint's tensors. It can be pickled, so one rank can read it for all."""

    def __init__(self, folder: Path) -> None:
        with reading():
            index = dcp.FileSystemReader(folder).read_metadata()
        self._folder, self._places = folder, index.storage_data
        self._entries = {
            key: entry
            for key, entry in index.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self._entries:
            raise UnreadableCheckpoint(f"it has no tensor {key}")
        return tuple(self._entries[key].size)

    def read(self, key: str, corner: Sequence[int], into: Tensor) -> list[ChunkPart]:
        """Fill `into` with the box at `corner`. Any part beyond the tensor's end is left alone.

        Whole chunks are checked at once. It gives the parts of the others, for `check_parts`.
        """
        entry, parts = self._entries[key], []
        for chunk in entry.chunks:
            first = np.maximum(corner, chunk.offsets)
            end = np.minimum(np.add(corner, into.shape), np.add(chunk.offsets, chunk.sizes))
            if (end <= first).any():
                continue
            box = torch.empty((end - first).tolist(), dtype=entry.properties.dtype)
            with reading():
                place = self._places[MetadataIndex(key, chunk.offsets)]
                with (self._folder / place.relative_path).open("rb", buffering=0) as file:
                    archive = _Archive(file, place.offset, place.length)
                    name = key, place.relative_path, place.offset
                    parts.append(archive.read_box(name, chunk.sizes, first - chunk.offsets, box))
            into[tuple(map(slice, first - corner, end - corner))] = box
        check_parts(parts)
        return [part for part in parts if part.nbytes < part.chunk_bytes]


class _Archive(io.RawIOBase):
    """One stored chunk: a stretch of a checkpoint's file, as a file of its own."""

    def __init__(self, file: io.FileIO, start: int, length: int) -> None:
        self._file, self._start, self._end = file, start, start + length
        if os.fstat(file.fileno()).st_size < self._end:
            raise ValueError(f"{Path(str(file.name)).name} is cut short")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: self._start, os.SEEK_CUR: self._file.tell(), os.SEEK_END: self._end}
        return self._file.seek(base[whence] + offset) - self._start

    def read(self, size: int = -1) -> bytes:
        left = self._end - self._file.tell()
        return self._file.read(left if size < 0 else min(size, left))

    def read_box(
        self, name: tuple[str, str, int], shape: Sequence[int], corner: np.ndarray, box: Tensor
    ) -> ChunkPart:
        """Fill `box` from a chunk of `shape`, with one read for each run of adjacent values."""
        values_at, stored_crc = self._find_values(nbytes := math.prod(shape) * box.itemsize)
        last_cut = max((dim for dim, size in enumerate(shape) if box.shape[dim] < size), default=0)
        steps = (np.arange(size if dim < last_cut else 1) for dim, size in enumerate(box.shape))
        starts = np.ravel_multi_index(np.ix_(*map(np.add, corner, steps)), shape).ravel()
        runs = box.view(len(starts), -1).view(torch.uint8).numpy()
        places = (starts * box.itemsize).tolist()
        for place, run in zip(places, runs, strict=True):
            self.seek(values_at + place)
            while len(run):  # one read gives at most 2 GB
                if not (count := self._file.readinto(run)):
                    raise EOFError("a file was cut short while it was read")
                run = run[count:]
        return ChunkPart(
            name, nbytes, stored_crc, places[0], box.nbytes, _crc(places, runs, nbytes)
        )

    def _find_values(self, nbytes: int) -> tuple[int, int]:
        """Give the offset of the chunk's values, and their stored CRC-32."""
        with zipfile.ZipFile(self) as archive:
            (entry,) = (e for e in archive.infolist() if e.filename.endswith("/data/0"))
        self.seek(entry.header_offset)
        signature, *lengths = _ZIP_ENTRY.unpack(self.read(_ZIP_ENTRY.size))
        if signature != b"PK\x03\x04" or not entry.file_size == entry.compress_size == nbytes:
            raise ValueError(f"{Path(str(self._file.name)).name} does not match the index")
        return entry.header_offset + _ZIP_ENTRY.size + sum(lengths), entry.CRC


def _crc(places: list[int], runs: np.ndarray, nbytes: int) -> int:
    """The CRC-32 of a chunk that has these runs of bytes, and zeros elsewhere.

    CRC-32 is linear but for a constant, which only the part with the chunk's first byte carries.
    """
    mask = 0xFFFFFFFF if places[0] else 0
    crc = mask
    for place, run, following in zip(places, runs, [*places[1:], nbytes], strict=True):
        crc = zlib.crc32(run, crc)
        for at in range(place + len(run), following, len(_ZEROS)):
            crc = zlib.crc32(_ZEROS[: following - at], crc)
    return crc ^ mask
