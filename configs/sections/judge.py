"""The `judge` section: the model that `reward=judge` asks."""

from offbeat.configs.sections.base import Section, Text


class JudgeConfig(Section, frozen=True):
    url: Text | None = None
    """For `reward=judge`: an OpenAI-style base URL. Its key goes in `OFFBEAT_JUDGE_API_KEY`."""
    model: Text | None = None
    """The judge's name at that URL."""
    rubric: Text | None = None
    """What the judge should ask of a response. Default: is it correct and complete?."""
