"""A built-in task environment of `offbeat improve`: `improve.adapter=gui`."""

import asyncio
import base64
import contextlib
import json
import re
import shutil
from collections.abc import AsyncIterator
from typing import Any

from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.extras import require
from offbeat.configs.paths import user_path
from offbeat.improving.api import Adapter, Feedback, Row

MAX_PAGE_BYTES = 1 << 20  # a data URL holds 2 MiB
_CONTROL = re.compile(r"^(?:\[[ x]\]|\[button\]) (.+)$", re.M)
_FIND = r"""
const tidy = text => text.replace(/\s+/g, " ").trim();
const nameOf = e => tidy(e.ariaLabel || e.labels?.[0]?.innerText || e.innerText || e.value || "");
const kinds = "button, a[href], summary, [role=button], " +
    ["checkbox", "radio", "submit", "button"].map(kind => `input[type=${kind}]`).join();
const controls = [...document.querySelectorAll(kinds)]
    .filter(e => e.checkVisibility() && !e.disabled && nameOf(e));
"""
_LOOK = rf"""() => {{ {_FIND}
const names = new Set(controls.map(nameOf));
const mark = e => e.matches("[type=checkbox], [type=radio]") ? (e.checked ? "x" : " ") : "button";
const text = document.body.innerText.split("\n").map(tidy).filter(line => line && !names.has(line));
return [[...text, ...controls.map(e => `[${{mark(e)}}] ${{nameOf(e)}}`)], window.score ?? null];
}}"""
_CLICK = f"name => {{ {_FIND} controls.find(e => nameOf(e) === name)?.click(); }}"

PageTask = dict[str, Any]


class Gui(Adapter):
    """Has the policy click through a small local page, in headless Chromium with no network."""

    columns = ("page",)
    turns = 8

    def __init__(self, folder: str = ".") -> None:
        """A row's `page` is a file in `folder`. It reads `window.task` and sets `window.score`."""
        require("playwright", "improve.adapter=gui")
        self._program = shutil.which("chromium") or shutil.which("chromium-browser")
        if not self._program:
            raise ConfigError("improve.adapter=gui needs Chromium. Run: apt-get install chromium")
        self._folder, self._html = user_path(folder), dict[str, bytes]()
        self._stack, self._idle = contextlib.AsyncExitStack(), list[Any]()
        self._context: asyncio.Task[Any] | None = None

    def tasks(self, rows: list[Row]) -> list[PageTask]:
        for row in rows:
            if (name := row.text("page").strip()) not in self._html:
                self._html[name] = self._read(name, row.place)
        return [row | {"page": row["page"].strip()} for row in rows]

    async def start(self, task: PageTask) -> str:
        async with self._opened(task) as page:
            return _prompt((await page.evaluate(_LOOK))[0])

    def read(self, reply: str, state: str) -> str | None:
        """Return the control that the reply names first."""
        names = sorted(_CONTROL.findall(state), key=len, reverse=True)
        found = ((re.search(rf"(?<!\w){re.escape(n)}(?!\w)", reply, re.I), n) for n in names)
        places = [(match.start(), name) for match, name in found if match]
        return min(places, key=lambda place: place[0])[1] if places else None

    async def evaluate(self, task: PageTask, path: list[str], action: str) -> Feedback:
        async with self._opened(task) as page:
            for name in [*path, action]:
                await page.evaluate(_CLICK, name)
            lines, score = await page.evaluate(_LOOK)
        if score is not None:
            return Feedback(f"score: {score}", float(score), done=True)
        return Feedback("\n".join(lines), None, _prompt(lines))

    async def close(self) -> None:
        self._context, self._idle = None, []
        await self._stack.aclose()

    def _read(self, name: str, place: str) -> bytes:
        try:
            if (path := self._folder / name).stat().st_size > MAX_PAGE_BYTES:
                raise DataError(f"{place}: {path} is above the limit of 1 MiB for a page.")
            return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            raise DataError(f"{place}: can't read {path}: {error.strerror}.") from None

    @contextlib.asynccontextmanager
    async def _opened(self, task: PageTask) -> AsyncIterator[Any]:
        self._context = self._context or asyncio.create_task(self._launch())
        context = await asyncio.shield(self._context)
        page = self._idle.pop() if self._idle else await context.new_page()
        data = json.dumps(task, default=str).replace("<", "\\u003c")
        html = f"<!doctype html><script>window.task={data}</script>".encode()
        encoded = base64.b64encode(html + self._html[task["page"]]).decode()
        await page.goto(f"data:text/html;charset=utf-8;base64,{encoded}")
        yield page
        self._idle.append(page)

    async def _launch(self) -> Any:
        from playwright.async_api import async_playwright

        playwright = await self._stack.enter_async_context(async_playwright())
        browser = await playwright.chromium.launch(
            executable_path=self._program,
            args=["--host-resolver-rules=MAP * ~NOTFOUND"],
            handle_sigint=False,  # the run closes it, once the clicks under way are recorded
        )
        self._stack.push_async_callback(browser.close)
        return await browser.new_context(offline=True)


def _prompt(lines: list[str]) -> str:
    return "\n".join([*lines, "Which do you click next? Answer with its name only."])
