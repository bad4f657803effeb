"""The `recovery` section of the config."""

from offbeat.configs.sections.base import CountOrZero, MayChangeSection


class RecoveryConfig(MayChangeSection, frozen=True):
    """How often a run starts a lost process again before it gives up."""

    restarts: CountOrZero = 5
    """The most times that one command restarts the learner."""
    replacements: CountOrZero = 3
    """The most times in a row, with no step between, that one engine or actor is replaced."""
