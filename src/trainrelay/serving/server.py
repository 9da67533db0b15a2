"""Listens on a port, and runs the endpoint there on uvicorn."""

import ipaddress
import socket

import uvicorn
from starlette.types import ASGIApp

from trainrelay.errors import UsageError
from trainrelay.serving.app import TOKEN_VARIABLE

_FINISH_SECONDS = 25
# Longer than most proxies keep an idle connection, or one would be closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found)  # IPv4 first, which is what most clients try
        if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
            raise UsageError(
                f"other machines could reach {address[0]}, so set {TOKEN_VARIABLE} to a "
                "secret that clients must send as a bearer token"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot listen on {host}:{port}: {cause}") from None
    # asyncio sets this only on sockets of its own. Without it, each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    """On SIGTERM or SIGINT it answers the requests under way, and then raises the signal again."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FINISH_SECONDS,
    )
    return uvicorn.Server(config)
