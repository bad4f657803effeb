"""The HTTP client session for calls between the roles of a run."""

import aiohttp


def new_session() -> aiohttp.ClientSession:
    """Open a session with no proxy and no cap on connections.

    Idle connections close before uvicorn's limit of 5 s, so SGLang never closes one under us.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
