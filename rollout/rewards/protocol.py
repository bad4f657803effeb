"""The messages between an actor and its reward workers."""

from msgspec import Struct, field

from offbeat.rollout.agents.api import Episode
from offbeat.rollout.agents.sandbox_client import SandboxAccess
from offbeat.rollout.data.messages import THINK_START
from offbeat.rollout.data.tasks import Task
from offbeat.rollout.rewards.builtin import without_reasoning


class Call(Struct, frozen=True):
    """A request to score one episode."""

    completion: str
    task: Task
    episode: Episode
    starts_in_reasoning: bool = False  # the prompt opened a reasoning block
    sandbox: SandboxAccess | None = None

    @property
    def reply(self) -> str:
        """The completion without its reasoning."""
        return without_reasoning(THINK_START * self.starts_in_reasoning + self.completion)


class Result(Struct, frozen=True):
    """An episode's reward and the further numbers to log, or why scoring failed."""

    reward: float = 0.0
    signals: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
