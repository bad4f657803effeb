"""Read and watch engines.txt, which lists the user's servers for a live run, one URL to a line."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from offbeat.configs import hiding
from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.base import check_url
from offbeat.runtime.files import write_whole

MAX_BYTES = 1 << 20
_POLL_S = 1
_HEADER = (
    "# Add a server's URL on a line of its own, and it joins the run. Remove it, and it leaves.\n"
)


def write(path: Path, urls: list[str]) -> None:
    lines = dict.fromkeys(f"{hiding.hidden(url)}\n" for url in urls)  # a variable may hold several
    write_whole(path, (_HEADER + "".join(lines)).encode())


def parse(content: bytes, path: Path) -> list[str]:
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    text, urls = hiding.revealed(text), []
    for number, line in enumerate(text.splitlines(), 1):
        for url in re.findall(r"[^\s,;\"']+", line.partition("#")[0]):
            check_url(url, f"{path}, line {number}")
            urls.append(url.rstrip("/"))
    return list(dict.fromkeys(urls))


async def changes(path: Path, say: Callable[[str], None]) -> AsyncIterator[list[str]]:
    """Yield the list at the start and after each edit. A bad edit is reported and ignored."""

    def read() -> bytes | None:
        try:
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError:
            return None

    last, applied = read(), None
    while True:
        content = await asyncio.to_thread(read)
        # It must read the same twice, or we might catch an editor in the middle of saving.
        if content is not None and content == last and content != applied:
            applied = content
            try:
                yield parse(content, path)
            except ConfigError as error:
                say(f"The engines stay as they are. {error}")
        last = content
        await asyncio.sleep(_POLL_S)
