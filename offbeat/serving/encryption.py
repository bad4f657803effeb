"""Encrypts exported weights with age, for a client that gives public keys."""

import asyncio
from pathlib import Path
from typing import Any

import pyrage

from offbeat.serving.errors import Refused
from offbeat.serving.store import Saved

MAX_RECIPIENTS = 10  # as the SDK documents it
_SUFFIX = ".age"


def read_recipients(keys: list[str] | None) -> list[Any]:
    if keys is not None and not 0 < len(keys) <= MAX_RECIPIENTS:
        raise Refused(f"age_encryption_recipients must hold 1 to {MAX_RECIPIENTS} keys.")
    kinds = {True: pyrage.x25519.Recipient, False: pyrage.ssh.Recipient}
    try:
        return [kinds[key.startswith("age1")].from_str(key.strip()) for key in keys or []]
    except pyrage.RecipientError:
        raise Refused("age_encryption_recipients must be public keys of age or SSH.") from None


async def encrypt(folder: Path, recipients: list[Any]) -> None:
    for path in [*folder.iterdir()] if recipients else []:
        await asyncio.to_thread(pyrage.encrypt_file, str(path), f"{path}{_SUFFIX}", recipients)
        path.unlink()


def check_plain(saved: Saved) -> None:
    if any(path.suffix == _SUFFIX for path in saved.files()):
        raise Refused(f"{saved.entry.path} is encrypted, so it can only be downloaded.")
