"""Runs an agent through one episode, with its model calls recorded by the gateway."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from offbeat.configs.sections.rollout import RolloutConfig
from offbeat.rollout import api
from offbeat.rollout.agents.pool import AgentPool
from offbeat.rollout.agents.worker import AgentCall
from offbeat.rollout.data.messages import json_text
from offbeat.rollout.data.tasks import DataTask
from offbeat.rollout.gateway.chat import ChatModel
from offbeat.rollout.gateway.server import Gateway
from offbeat.rollout.gateway.session import Session
from offbeat.rollout.records import Segment
from offbeat.rollout.sandboxes.service import SandboxLease

DEFAULT_TURNS = 100


@dataclass(frozen=True)
class UnscoredEpisode:
    """A finished episode that has yet to be scored."""

    completion: str
    view: api.Episode
    segments: list[Segment] = field(default_factory=list)
    starts_in_reasoning: bool = False


class AgentRunner:
    """Opens a gateway session for each episode, runs the agent, and judges how it ended."""

    def __init__(
        self, config: RolloutConfig, gateway: Gateway, pool: AgentPool, is_env: bool
    ) -> None:
        self._rollout, self._is_env = config, is_env
        self._gateway, self.pool = gateway, pool

    async def play(
        self, task: DataTask, model: ChatModel, budget: int, lease: SandboxLease | None, alone: bool
    ) -> UnscoredEpisode | str:
        """The episode, or why the agent failed. Faults of the infrastructure are raised."""
        session = Session(model, budget, self._rollout.max_turns or DEFAULT_TURNS)
        with self._gateway.admit(session) as llm:
            run = self.pool.alone if alone else self.pool.together
            ending = await run(AgentCall(task, llm, lease.access if lease else None))
        if fault := session.fault or (lease and lease.fault):  # even if the agent caught it
            raise fault
        if ending.timed_out:
            return f"the agent took longer than rollout.timeout_s={self._rollout.timeout_s:g}"
        view = replace(session.episode(), result=ending.result)
        if session.refusal and not session.turns:
            return f"the gateway refused the agent's first call. {session.refusal}"
        if ending.error and (self._is_env or not session.limit):
            if not (self._rollout.score_errors and session.turns):
                return ending.error
            if view.finish_reason != "length":  # a cut reply counts as truncated all the same
                view = replace(view, finish_reason="error")
        has_text = ending.result is not None and not self._is_env
        return UnscoredEpisode(json_text(ending.result) if has_text else session.last_reply, view)
