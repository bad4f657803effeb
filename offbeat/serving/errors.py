"""Errors that end one request and nothing else. The client is shown the message."""


class Refused(Exception):
    """The request is at fault."""

    status = 400


class NotFound(Refused):
    """The request names something that does not exist."""

    status = 404


class Busy(Refused):
    """The server is at one of its limits."""

    status = 429  # the SDK waits, and sends the request again


class Failed(Exception):
    """The request was sound, and the server could not carry it out."""
