"""Stores the clients' checkpoints. Each is a folder with its own index entry, made by a rename."""

import asyncio
import contextlib
import re
import secrets
import shutil
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from offbeat.output import Say
from offbeat.runtime.files import flush_to_disk, write_json
from offbeat.serving.errors import Failed, NotFound, Refused
from offbeat.trainer.megatron.tenants.records import AdapterSpec

SaveKind = Literal["weights", "sampler_weights", "external_weights"]

ENTRY_FILE = "checkpoint.json"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.=+@-]{0,127}")
_TTL_S = range(3600, 3653 * 86400 + 1)  # as the SDK documents it


class IndexEntry(Struct, frozen=True):
    """What a checkpoint's checkpoint.json says of it."""

    model_id: str
    kind: SaveKind
    name: str
    spec: AdapterSpec
    model_metadata: dict[str, Any] | None
    user_metadata: dict[str, str] | None
    time: datetime
    expires_at: datetime | None
    size_bytes: int = 0

    @property
    def path(self) -> str:
        return f"tinker://{self.model_id}/{self.kind}/{self.name}"


class Saved(Struct, frozen=True):
    """A checkpoint on disk."""

    folder: Path
    entry: IndexEntry

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("[!.]*") if path.name != ENTRY_FILE)


def expiry(ttl_seconds: int | None) -> datetime | None:
    if ttl_seconds is None:
        return None
    if ttl_seconds not in _TTL_S:
        raise Refused("ttl_seconds must be from 3600, an hour, to ten years.")
    return datetime.now(UTC) + timedelta(seconds=ttl_seconds)


class CheckpointStore:
    """Lists, saves and deletes checkpoints by their tinker:// paths. They outlast a restart."""

    def __init__(self, folder: Path, scratch: Path, say: Say) -> None:
        self._folder, self._scratch, self._say = folder, scratch, say
        self._saved: dict[str, Saved] = {}  # by path, oldest first
        folder.mkdir(exist_ok=True)
        found = []
        for part in (path for path in folder.iterdir() if path.is_dir()):
            try:
                entry = msgspec.json.decode((part / ENTRY_FILE).read_bytes(), type=IndexEntry)
                found.append(Saved(part, entry))
            except (OSError, ValueError, RecursionError) as error:
                say(f"warning {part} is left out, since its {ENTRY_FILE} can't be read: {error}")
        for saved in sorted(found, key=lambda saved: saved.entry.time):
            if earlier := self._saved.pop(saved.entry.path, None):  # a crash cut an overwrite short
                shutil.rmtree(earlier.folder, ignore_errors=True)
            self._saved[saved.entry.path] = saved

    def all(self) -> list[Saved]:
        """Return every checkpoint, newest first."""
        return [*reversed(self._saved.values())]

    def find(self, path: str) -> Saved:
        if path not in self._saved:
            raise NotFound(f"There is no checkpoint {path!r:.300}. Was it deleted?")
        return self._saved[path]

    @contextlib.asynccontextmanager
    async def saving(self, entry: IndexEntry, overwrite: bool) -> AsyncIterator[Path]:
        """Give an empty folder to fill. An overwritten checkpoint stays until this is on disk."""
        if not _NAME.fullmatch(entry.name):
            raise Refused(
                f"{entry.name!r:.200} is no name for a checkpoint. Use up to 128 letters, digits "
                "and _ . = + @ -, and start with a letter, a digit or _."
            )
        if entry.path in self._saved and not overwrite:
            raise Refused(f"{entry.path} exists already. Delete it, or choose another name.")
        name = f"{entry.name}-{secrets.token_hex(8)}"
        draft = self._scratch / name
        try:
            draft.mkdir(parents=True)
            yield draft
            saved = await asyncio.to_thread(_commit, draft, self._folder / name, entry)
        except Exception as error:  # not on a cancel, after which the commit may still be running
            shutil.rmtree(draft, ignore_errors=True)
            if isinstance(error, OSError):
                raise Failed(f"{entry.path} could not be saved: {error}") from None
            raise
        earlier, self._saved[entry.path] = self._saved.pop(entry.path, None), saved
        if earlier:
            await self._remove(earlier.folder)

    def set_ttl(self, path: str, ttl_seconds: int | None) -> None:
        saved = self.find(path)
        entry = replace(saved.entry, expires_at=expiry(ttl_seconds))
        write_json(saved.folder / ENTRY_FILE, entry)
        self._saved[path] = Saved(saved.folder, entry)

    async def delete(self, path: str) -> None:
        folder = self.find(path).folder
        del self._saved[path]
        await self._remove(folder)

    async def delete_expired(self) -> None:
        for path in list(self._saved):
            expires_at = path in self._saved and self._saved[path].entry.expires_at
            if expires_at and expires_at < datetime.now(UTC):
                try:
                    await self.delete(path)
                except OSError as error:
                    self._say(f"warning {path} has expired, and can't be removed: {error}")

    async def _remove(self, folder: Path) -> None:
        """Delete a folder. It is renamed first, so that half a checkpoint never looks whole."""
        with contextlib.suppress(FileNotFoundError):
            moved = folder.rename(self._scratch / folder.name)
            await asyncio.to_thread(shutil.rmtree, moved, ignore_errors=True)


def _commit(draft: Path, folder: Path, entry: IndexEntry) -> Saved:
    entry = replace(entry, size_bytes=sum(path.stat().st_size for path in draft.iterdir()))
    (draft / ENTRY_FILE).write_bytes(msgspec.json.encode(entry))
    for path in [*draft.iterdir(), draft]:
        flush_to_disk(path)
    draft.rename(folder)
    flush_to_disk(folder.parent)
    return Saved(folder, entry)
