"""The messages between an actor and its agent workers."""

from typing import Any

from msgspec import Struct

from offbeat.rollout.agents.api import LLM
from offbeat.rollout.agents.sandbox_client import SandboxAccess
from offbeat.rollout.data.tasks import Task


class AgentCall(Struct, frozen=True):
    """A request to run the agent for one episode."""

    task: Task
    llm: LLM
    sandbox: SandboxAccess | None


class AgentResult(Struct, frozen=True):
    """What the agent returned, or why it did not return."""

    result: Any = None
    error: str | None = None  # its traceback
    timed_out: bool = False
