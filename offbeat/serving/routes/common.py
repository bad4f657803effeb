"""What the routes share: reading a request, and writing a reply."""

import json
from typing import Any, TypeVar

import msgspec
import pydantic
from aiohttp import web

from offbeat.serving.errors import Refused
from offbeat.serving.state import ServerState

API = "/api/v1"
STATE = web.AppKey("state", ServerState)
MAX_METADATA_BYTES = 64 << 10

Asked = TypeVar("Asked", bound=pydantic.BaseModel)
T = TypeVar("T")


async def read(request: web.Request, kind: type[Asked]) -> Asked:
    """Parse the body as one of the SDK's own types, which refuse a key that they don't know."""
    try:
        asked = kind.model_validate(await read_plain(request, dict[str, Any]))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"{'.'.join(map(str, first['loc'])):.200}: {first['msg']}.") from None
    labels = [getattr(asked, name, None) for name in ("user_metadata", "display_name")]
    if len(msgspec.json.encode(labels)) > MAX_METADATA_BYTES:
        raise Refused(f"user_metadata is larger than {MAX_METADATA_BYTES >> 10} KiB.")
    return asked


async def read_plain(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (ValueError, RecursionError) as error:
        raise Refused(f"The body is not the JSON that this route takes: {error}") from None


def as_texts(metadata: dict[str, Any] | None) -> dict[str, str] | None:
    """Turn metadata's values into strings. The SDK sends any values, but reads only strings."""
    return metadata and {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}


def reply(body: object, status: int = 200) -> web.Response:
    if isinstance(body, bytes):
        return web.Response(body=body, content_type="application/x-protobuf")
    encoded = msgspec.json.encode(body)
    return web.Response(body=encoded, status=status, content_type="application/json")
