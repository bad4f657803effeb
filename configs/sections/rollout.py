"""The `rollout` section: how episodes are sampled."""

from typing import Annotated

from msgspec import Meta

from offbeat.configs.sections.base import Count, Portion, Samples, Seconds, Section, Share


class RolloutConfig(Section, frozen=True):
    samples_per_prompt: Samples = 8
    """Episodes in a group, at least 2 for a group baseline. Some presets set it."""
    max_new_tokens: Count = 512
    """Token budget of an episode."""
    max_context_tokens: Count | None = None
    """The longest that one call's prompt and reply may be. Default: the model's context."""
    max_turns: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """Model calls in an episode. Default: 100."""
    keep_reasoning: bool = True
    """Earlier turns keep their reasoning in the context. With false, each such turn starts a
    branch."""
    score_errors: bool = False
    """Score an episode whose agent raised after a model call, and don't fail it."""
    temperature: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    """The learner scores at this temperature too."""
    top_p: Portion = 1.0
    """Log-probs are taken before this cut, on both sides."""
    actors: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """Actor processes. Default: [as many as the engines keep busy](architecture.md#actors)."""
    timeout_s: Seconds = 3600.0
    """An episode fails if its generation, or its agent, takes longer."""
    reward_timeout_s: Seconds = 60.0
    """An episode fails if its reward takes longer."""
    reward_workers: Annotated[int, Meta(ge=1, le=1024)] = 8
    """The most processes that an actor starts for a plain reward."""
    max_failure_rate: Share = 0.5
    """The run stops if more of the recent episodes fail."""
