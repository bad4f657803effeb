"""The clients' sessions, with the models and samplers that last as long as each does."""

import secrets
import shutil
import time
import uuid
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from offbeat.serving.errors import Busy, NotFound
from offbeat.serving.futures import Order
from offbeat.trainer.megatron.tenants.records import AdapterSpec

MAX_SESSIONS = 4096
_GONE = "Its session has ended, or the server was restarted."


class AdapterCopy:
    """An unnamed copy of an adapter. Its folder is removed once no sampler or request holds it."""

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / f"snapshot-{secrets.token_hex(8)}"
        self.folder.mkdir(parents=True)
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


@dataclass(eq=False)
class ClientModel:
    """A LoRA adapter that a client is training, which the API calls a model."""

    id: str
    spec: AdapterSpec
    user_metadata: dict[str, Any] | None
    order: Order = field(default_factory=Order)
    used_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    inflight: AdapterCopy | None = None  # what all its inflight samplers use


@dataclass(frozen=True)
class Sampler:
    """Says which weights a sampling client uses. With no field set, that is the base model."""

    path: str | None = None  # of a checkpoint
    folder: Path | None = None  # which that checkpoint had, since it may be overwritten
    follows: ClientModel | None = None
    has_snapshot: bool = False


@dataclass(eq=False)
class ApiSession:
    """One connected client, and the models, samplers and sampling requests that it owns."""

    id: str
    user_metadata: dict[str, Any] | None
    display_name: str | None
    seen_at: float = field(default_factory=time.monotonic)
    models: dict[str, ClientModel] = field(default_factory=dict)
    samplers: dict[str, Sampler] = field(default_factory=dict)
    # By sampler. The one that was used last comes last.
    snapshots: OrderedDict[str, AdapterCopy] = field(default_factory=OrderedDict)
    open_samples: set[str] = field(default_factory=set)  # their request ids

    def model_id(self, number: int) -> str:
        return f"{self.id}:train:{number}"  # the SDK works this out for itself

    def sampler_id(self, number: int) -> str:
        return f"{self.id}:sample:{number}"

    def model(self, model_id: str) -> ClientModel:
        if model_id not in self.models:
            raise NotFound(f"There is no model {model_id!r:.200}.")
        return self.models[model_id]

    def sampler(self, sampler_id: str) -> Sampler:
        if sampler_id not in self.samplers:
            raise NotFound(f"There is no sampler {sampler_id!r:.200}.")
        return self.samplers[sampler_id]


class Sessions:
    """The live sessions, by id."""

    def __init__(self) -> None:
        self.live: dict[str, ApiSession] = {}

    def open(self, user_metadata: dict[str, Any] | None, display_name: str | None) -> ApiSession:
        if len(self.live) == MAX_SESSIONS:
            raise Busy(f"The server has {MAX_SESSIONS} sessions.")
        session = ApiSession(str(uuid.uuid4()), user_metadata, display_name)
        self.live[session.id] = session
        return session

    def of(self, any_id: str) -> ApiSession:
        """Find a session by its id or that of its model, sampler or request, and mark it seen."""
        if not (session := self.live.get(any_id.partition(":")[0])):
            raise NotFound(f"There is no {any_id!r:.200}. {_GONE}")
        session.seen_at = time.monotonic()
        return session

    def silent_for(self, seconds: float) -> list[ApiSession]:
        return [s for s in self.live.values() if time.monotonic() - s.seen_at > seconds]
