"""The `judge` section of the config."""

from offbeat.configs.sections.base import Section, Text
from offbeat.configs.sections.marks import MayChange


class JudgeConfig(Section, frozen=True):
    """The language model that scores responses under `reward=judge`."""

    url: MayChange[Text | None] = None
    """The OpenAI-style base URL that `reward=judge` calls. Set `OFFBEAT_JUDGE_API_KEY` for it."""
    model: Text | None = None
    """The name of the judge model at `judge.url`."""
    rubric: Text | None = None
    """What the judge should ask of a response. Default: is it correct and complete?"""
