"""Sockets. Ports bind loopback unless a peer is on another host."""

import ipaddress
import socket

LOOPBACK = "127.0.0.1"


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), backlog=4096)


def url_of(listener: socket.socket) -> str:
    return "http://{}:{}".format(*listener.getsockname()[:2])


def reserve_port() -> socket.socket:
    """Hold a port for a server that binds it itself. Linux lets it in, and gives it to no other."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    return holder


def address_towards(host: str) -> str:
    """Our address, as `host` would reach it."""
    target = socket.gethostbyname(host)
    if ipaddress.ip_address(target).is_loopback:
        return LOOPBACK
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))  # this only picks a route: nothing is sent
        return probe.getsockname()[0]


def loopback_interface() -> str:
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
