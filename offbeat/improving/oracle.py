"""Gets real feedback from the adapter, which may be slow or cost money."""

import asyncio
import contextlib
import inspect
import math
import secrets
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import msgspec

from offbeat.configs.errors import OffbeatError, RunError
from offbeat.configs.sections.improve import ImproveConfig
from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.configs.text import encodable
from offbeat.improving.api import Feedback
from offbeat.improving.domain import Domain, SplitTask, failure
from offbeat.improving.records import Paid
from offbeat.output import Say
from offbeat.rollout.sandboxes.client import AsyncSandbox, Sandbox
from offbeat.rollout.sandboxes.service import SandboxService
from offbeat.runtime.files import append_durably, reopen
from offbeat.runtime.threads import in_thread


class Oracle:
    """Evaluates actions. Each result is journalled before it is used, and is never paid twice."""

    def __init__(
        self, config: ImproveConfig, sandbox: SandboxConfig, domain: Domain, journal: Path, say: Say
    ) -> None:
        self._config, self._sandbox_config = config, sandbox
        self._domain, self._journal, self._say = domain, journal, say
        self._known = {(p.task, p.path, p.action): p.feedback for p in reopen(journal, Paid)}
        self._starts: dict[str, str] = {}
        self._paying: set[asyncio.Task[Feedback]] = set()
        self._error: BaseException | None = None  # after it, nothing more is ordered
        self._sandboxes: SandboxService | None = None

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Open the adapter for one stage. Evaluations under way are recorded before it closes."""
        self._slots = asyncio.Semaphore(self._config.at_once)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._asked, "closing", self._domain.adapter.close)
            if self._domain.needs_sandbox:
                self._sandboxes = SandboxService(self._sandbox_config, None, secrets.token_hex(8))
                await self._sandboxes.listen()
                stack.push_async_callback(self._sandboxes.close)
                await self._sandboxes.pool()
            try:
                yield
            finally:
                if self._paying:
                    self._say(f"Waiting to record {len(self._paying)} evaluations under way.")
                    await asyncio.wait(self._paying)  # each has its own deadline

    async def start(self, task: SplitTask) -> str:
        if task.id not in self._starts:
            async with self._slots:
                doing = f"to start task {task.id}"
                state = await self._asked(doing, self._domain.adapter.start, task.value)
            if not isinstance(state, str):
                raise failure(TypeError(f"`start` must give text, not {state!r:.60}"), doing)
            self._starts[task.id] = state
        return self._starts[task.id]

    async def evaluate(self, task: SplitTask, path: tuple[str, ...], action: str) -> Feedback:
        if (key := (task.id, path, action)) in self._known:
            return self._known[key]
        async with self._slots:
            if self._error:
                raise self._error
            self._paying.add(paying := asyncio.create_task(self._pay(task, path, action)))
            paying.add_done_callback(self._forget)
            return await asyncio.shield(paying)

    def _forget(self, paying: asyncio.Task[Feedback]) -> None:
        self._paying.discard(paying)
        error = None if paying.cancelled() else paying.exception()
        self._error = self._error or error

    async def _pay(self, task: SplitTask, path: tuple[str, ...], action: str) -> Feedback:
        evaluate, doing = self._domain.adapter.evaluate, f"on task {task.id} with {action!r:.80}"
        if not self._sandboxes:
            given = await self._asked(doing, evaluate, task.value, [*path], action)
        else:
            async with self._sandboxes.lease(None) as lease:
                await lease.sandbox()
                kind = AsyncSandbox if inspect.iscoroutinefunction(evaluate) else Sandbox
                given = await self._asked(
                    doing, evaluate, task.value, [*path], action, sandbox=kind(lease.access)
                )
                if lease.fault:  # even if the adapter caught it
                    raise lease.fault
        feedback = _checked(given, self._domain.adapter.worst, doing)
        self._known[task.id, path, action] = feedback
        append_durably(self._journal, Paid(task.id, path, action, feedback))
        return feedback

    async def _asked(self, doing: str, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """Call an adapter's method under the deadline. A plain one runs on a thread."""
        try:
            async with asyncio.timeout(timeout_s := self._config.timeout_s) as deadline:
                if inspect.iscoroutinefunction(method):
                    return await method(*args, **named)
                return await in_thread(lambda: method(*args, **named))
        except OffbeatError:
            raise
        except Exception as error:
            if deadline.expired():
                late = f"The adapter took over improve.timeout_s={timeout_s:g} {doing}."
                raise RunError(f"{late} Raise that, and run the same command.") from None
            raise failure(error, doing) from None


def _checked(given: Any, worst: float, doing: str) -> Feedback:
    """Check an adapter's feedback, and turn numpy's numbers and booleans into Python's."""
    try:
        if not isinstance(given, Feedback):
            raise TypeError(f"`evaluate` must give an offbeat.Feedback, not {given!r:.60}")
        score, cost = None if given.score is None else float(given.score), float(given.cost)
        if not (math.isfinite(score or 0) and 0 <= cost < math.inf):
            raise ValueError(f"a score must be finite, and a cost also at least 0: {given!r:.200}")
        if score is not None and score < worst:
            raise ValueError(f"the score {score:g} is below the adapter's `worst`, {worst:g}")
        texts = msgspec.convert((given.observation, given.state), tuple[str, str | None])
        observation, state = (text and encodable(text) for text in texts)
        return Feedback(observation or "", score, state, bool(given.done), cost)
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise failure(error.with_traceback(None), doing) from None
