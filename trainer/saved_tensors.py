"""Read any box of a tensor from a torch distributed checkpoint, and no other values.

torch's own reader loads all of each stored chunk that a request touches. A chunk is a `torch.save`
archive, whose one storage is not compressed, so its rows can be read in place.
"""

import contextlib
import io
import math
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

_ZIP_ENTRY = struct.Struct("<4s22xHH")  # a signature, and the lengths of two fields that follow


class UnreadableCheckpoint(Exception):
    pass


def first_cause(error: BaseException) -> str:
    """torch's own message holds a traceback for each rank."""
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

    def read(self, key: str, corner: Sequence[int], into: Tensor) -> None:
        """Fill `into` with the box at `corner`. Any part beyond the tensor's end is left alone."""
        entry = self._entries[key]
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
                    archive.read_box(chunk.sizes, first - chunk.offsets, box)
            into[tuple(map(slice, first - corner, end - corner))] = box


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

    def read_box(self, shape: Sequence[int], corner: np.ndarray, box: Tensor) -> None:
        """`shape` is the chunk's. It takes one read for each run of adjacent values."""
        values_at = self._find_values(math.prod(shape) * box.itemsize)
        last_cut = max((dim for dim, size in enumerate(shape) if box.shape[dim] < size), default=0)
        steps = (np.arange(size if dim < last_cut else 1) for dim, size in enumerate(box.shape))
        starts = np.ravel_multi_index(np.ix_(*map(np.add, corner, steps)), shape).ravel()
        runs = box.view(len(starts), -1).view(torch.uint8).numpy()
        for start, run in zip(starts.tolist(), runs, strict=True):
            self.seek(values_at + start * box.itemsize)
            while len(run):  # one read gives at most 2 GB
                if not (count := self._file.readinto(run)):
                    raise EOFError("a file was cut short while it was read")
                run = run[count:]

    def _find_values(self, nbytes: int) -> int:
        with zipfile.ZipFile(self) as archive:
            (entry,) = (e for e in archive.infolist() if e.filename.endswith("/data/0"))
        self.seek(entry.header_offset)
        signature, *lengths = _ZIP_ENTRY.unpack(self.read(_ZIP_ENTRY.size))
        if signature != b"PK\x03\x04" or not entry.file_size == entry.compress_size == nbytes:
            raise ValueError(f"{Path(str(self._file.name)).name} does not match the index")
        return entry.header_offset + _ZIP_ENTRY.size + sum(lengths)
