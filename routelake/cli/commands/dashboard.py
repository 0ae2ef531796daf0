"""`routelake dashboard`."""

import secrets
import socket
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlencode

import typer

from routelake import validation
from routelake.cli.options.lake import LakeUrl
from routelake.cli.output.terminal import note, visible
from routelake.errors import needs_extra
from routelake.lake.lake import Lake


def dashboard(
    lake: LakeUrl,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8410,
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback, a token is demanded.")] = (
        "127.0.0.1"
    ),
    token: Annotated[
        str | None, typer.Option(envvar="ROUTELAKE_TOKEN", help="Demand this token, and not one made up at the start.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name by which browsers reach this server. May be repeated.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A tokenizer.json, its folder, or a cached model, for runs that name none.")
    ] = None,
) -> None:
    """Serve a live dashboard of a lake, with Prometheus gauges at /metrics."""
    with needs_extra("dashboard"):
        from routelake.dashboard import app, guard, server, vocabulary

    opened, hosts = Lake(lake), list(allow_host or ())
    token = None if token is None else validation.text("--token", token)
    if not guard.is_loopback(host):
        token = token or secrets.token_urlsafe(24)
        hosts += [host, socket.gethostname()]
    options = app.Options(token, hosts, vocabulary.load(tokenizer) if tokenizer else None)
    if not opened.runs():
        note(f"There are no runs in {lake} yet.")
    with server.listen(host, port) as listener, suppress(KeyboardInterrupt):
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        link = f"http://{name}:{listener.getsockname()[1]}/" + (f"?{urlencode({'token': token})}" if token else "")
        print(visible(f"The dashboard is at {link}"), flush=True)
        server.create_server(app.create_app(opened, options)).run([listener])
