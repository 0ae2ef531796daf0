"""Listening on an address."""

import socket

import uvicorn
from starlette.applications import Starlette

from routelake.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror or error).split(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port}: {cause}; see --host and --port") from error


def create_server(app: Starlette) -> uvicorn.Server:
    """It keeps no access log, where a link's token would show."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=2)
    return uvicorn.Server(config)
