"""Decides which HTTP calls use the environment's proxy. Calls within a run never do."""

import contextlib
import ipaddress
import os
import urllib.request
from urllib.parse import urlsplit


def proxy_for(url: str) -> str | None:
    """The proxy for a URL, by `http_proxy`, `no_proxy` and so on. None for loopback."""
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    proxy, host = proxies.get(parts.scheme) or proxies.get("all"), parts.hostname or ""
    place = parts.netloc.rpartition("@")[2]
    if not proxy or host == "localhost" or urllib.request.proxy_bypass(place):
        return None
    for network in ("127.0.0.0/8", "::1", "0.0.0.0", *proxies.get("no", "").split(",")):
        with contextlib.suppress(ValueError):  # urllib knows no ranges, such as 10.0.0.0/8
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return proxy if proxy.startswith("http") else None  # aiohttp speaks no SOCKS


def without_password(text: str, proxy: str | None) -> str:
    """Remove the proxy's login from an error, since aiohttp quotes the proxy's whole URL."""
    login, at, _ = urlsplit(proxy or "").netloc.rpartition("@")
    return text.replace(login + at, "") if at else text


def direct_to(*hosts: str) -> dict[str, str]:
    """The variables that make other programs' clients reach these hosts with no proxy."""
    before = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    listed = before if before == "*" else ",".join(dict.fromkeys(filter(None, [before, *hosts])))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), listed)
