"""`routelake proxy`."""

import socket
from typing import Annotated

import typer

from routelake.cli.options import shape
from routelake.cli.options.lake import LakeUrl, RunName
from routelake.cli.output.terminal import note
from routelake.errors import InputError, needs_extra
from routelake.ingest.http.middleware import DEFAULT_TIMEOUT, RoutingMiddleware


def proxy(
    lake: LakeUrl,
    upstream: Annotated[str, typer.Option(help="The vLLM, SGLang or FastDeploy server, as http://127.0.0.1:8000.")],
    run: RunName,
    model: shape.Model = None,
    layers: shape.Layers = None,
    experts: shape.Experts = None,
    top_k: shape.TopK = None,
    dense_layers: shape.DenseLayers = None,
    host: Annotated[str, typer.Option(help="The address to listen on. The proxy checks no one itself.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8100,
    wait: Annotated[bool, typer.Option(help="Answer only once the routing is committed.")] = True,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for the lake, after which a reply keeps its routing.")
    ] = DEFAULT_TIMEOUT,
    only_last_turn: shape.OnlyLastTurn = False,
    max_bytes: shape.MaxBytes = None,
    host_cache: shape.HostCache = False,
    branch: Annotated[
        bool, typer.Option("--branch", help="Store a turn whose history has changed as a branch, not as a conflict.")
    ] = False,
) -> None:
    """Stand in front of an engine's server, store each reply's routing, and pass on its key in its place."""
    with needs_extra("ingest"):
        import uvicorn

        from routelake.ingest.http.proxy import Forwarder

    forwarder = Forwarder(upstream)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        opened = shape.run_with_shape(lake, run, model, layers, experts, top_k, dense_layers)
        app = RoutingMiddleware(
            forwarder,
            run=opened,
            wait=wait,
            timeout=timeout,
            only_last_turn=only_last_turn,
            max_bytes=max_bytes,
            host_cache=host_cache or None,
            branch=branch or None,
        )
        # No access log: a query may hold a key. The engine's own date and server headers are passed on.
        config = uvicorn.Config(
            app, lifespan="on", ws="none", log_level="warning", access_log=False, server_header=False, date_header=False
        )
        address = f"[{host}]" if ":" in host else host
        note(f"Listening on http://{address}:{listener.getsockname()[1]} for {upstream}; storing in run {run!r}.")
        uvicorn.Server(config).run([listener])
