"""Whether a Tinker service is there. The SDK would try for minutes before it said so."""

import os
import urllib.error
import urllib.request

from offbeat.configs.errors import ConfigError
from offbeat.configs.extras import require
from offbeat.configs.sections.base import check_url

_TIMEOUT_S = 20


def check_service() -> None:
    """Without TINKER_BASE_URL, the SDK goes to the hosted one."""
    require("tinker", "backend=tinker")
    if not (url := os.environ.get("TINKER_BASE_URL")):
        return
    check_url(url, "TINKER_BASE_URL", "TINKER_API_KEY")
    try:
        urllib.request.urlopen(f"{url.rstrip('/')}/api/v1/healthz", timeout=_TIMEOUT_S).close()
    except urllib.error.HTTPError:
        pass  # it answers
    except (OSError, ValueError) as error:
        raise ConfigError(f"TINKER_BASE_URL={url} can't be reached: {error}") from None
