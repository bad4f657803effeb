"""The version of offbeat."""

__version__ = "0.1.0"
