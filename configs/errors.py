"""Errors whose message is written for the user. Anything else is a bug in offbeat."""


class OffbeatError(Exception):
    """Base of all errors that offbeat raises on purpose."""


class ConfigError(OffbeatError):
    """A key, a value or a model can't be used. The message says what to change."""


class DataError(OffbeatError):
    """A data file can't be used. The message names the file and the row."""


class RunError(OffbeatError):
    """A run had to stop. The message names the role, the host and the first cause."""


class EngineError(RunError):
    """An inference engine failed, or answered in a way that the run can't use."""
