"""Calls of the gateway from a worker process, as the built-in agents and catalogs make them."""

import contextlib
import http.client
import json
from typing import Any
from urllib.parse import urlsplit

import msgspec

from offbeat.rollout.api import LLM
from offbeat.rollout.data.messages import Json


class OutOfBudget(Exception):
    """The episode has no turn, token or context left."""


def complete(llm: LLM, messages: list[Json], **options: Any) -> Json:
    """The model's next message."""
    body = msgspec.json.encode({"model": llm.model, "messages": messages, **options})
    status, raw = post(f"{llm.base_url}/chat/completions", llm.api_key, body)
    reply = msgspec.json.decode(raw)
    if status != 200 or "error" in reply:  # a late one follows a status of 200
        raise (OutOfBudget if reply["error"]["code"] else RuntimeError)(reply["error"]["message"])
    return reply["choices"][0]["message"]


def last_text(llm: LLM) -> str:
    """The last reply as the model wrote it, with its reasoning."""
    return msgspec.json.decode(post(f"{llm.base_url}/last_text", llm.api_key, b"{}")[1])["text"]


def report_catalog(llm: LLM, text: str, in_place_of: int | None = None) -> int | None:
    """Has the gateway count a catalog's tokens, and note how many the next call is spared."""
    body = json.dumps({"text": text, "in_place_of": in_place_of}).encode()
    status, raw = post(f"{llm.base_url}/catalog", llm.api_key, body)
    return msgspec.json.decode(raw)["tokens"] if status == 200 else None


def post(url: str, key: str, body: bytes) -> tuple[int, bytes]:
    """Posts to our own actor, and so uses no proxy. The episode's deadline bounds the wait."""
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
        headers = {"Authorization": f"Bearer {key}", "X-Read-Timeout": "inf"}
        connection.request("POST", parts.path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
