"""The `recovery` section: how often lost processes are replaced."""

from offbeat.configs.sections.base import CountOrZero, Section


class RecoveryConfig(Section, frozen=True):
    restarts: CountOrZero = 5
    """Restarts of the learner in one command."""
    replacements: CountOrZero = 3
    """Replacements of one engine or actor in a row, with no step between."""
