"""The part in vLLM's HTTP server: tags in a request's body, the control routes, and our figures in /metrics."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs

from routelake import validation
from routelake.capture.engines.serving.key_header import KeyHeader
from routelake.capture.engines.serving.metrics import METRICS, PREFIX, total
from routelake.capture.engines.vllm import internals
from routelake.capture.engines.vllm.control import acall
from routelake.capture.engines.vllm.front_end import read_tags
from routelake.capture.engines.vllm.messages import ROUTE, TAGS
from routelake.errors import RouteLakeError
from routelake.models.patches import wrap

_SCRAPE_SECONDS = 2.0  # a scrape of a busy engine gets the last figures


@cache
def install_routes(format_version: int, branch: bool) -> None:
    wrap(internals.find("launchers.app"), "attach_endpoint_plugins", partial(_attach, branch))
    # What stands between the reply's id and the number that the route adds to it.
    for name, separator in {":ChatCompletionRequest": None, ":CompletionRequest": "-", "ResponsesRequest": "_"}.items():
        internals.wrap_class(internals.find(name), "to_sampling_params", partial(_pass_tags, format_version, separator))


def _pass_tags(
    format_version: int, separator: str | None, original: Callable[..., Any], body: Any, *args: Any, **kwargs: Any
) -> Any:
    params = original(*args, **kwargs)
    extra = dict(params.extra_args or {})
    if (tags := (body.model_extra or {}).get(TAGS, extra.get(TAGS))) is not None:
        read_tags(tags, format_version)  # now, while a stream can still answer 400
        extra[TAGS] = tags
    if separator is not None:
        prompts = body.prompt if separator == "-" else None
        extra[ROUTE] = separator, isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)
    params.extra_args = extra or None
    return params


def _attach(branch: bool, original: Callable[..., None], app: Any, *args: Any, **kwargs: Any) -> None:
    original(app, *args, **kwargs)
    keys = [key for key in app.state.args.api_key or [envs.VLLM_API_KEY] if key]
    guard = internals.find("AuthenticationMiddleware")(app, keys) if keys else None
    for action in ("policy_version", "suspend", "resume", "flush", "stats"):
        method = "GET" if action == "stats" else "POST"
        app.add_route(f"/routelake/{action}", partial(_answer, action, guard), [method], name=f"routelake_{action}")
    app.add_middleware(_AddOurMetrics)
    if branch:
        app.add_middleware(KeyHeader)


async def _answer(action: str, guard: Any, request: Request) -> JSONResponse:
    if guard is not None and not guard.verify_token(request.headers):
        return JSONResponse({"error": "Unauthorized"}, 401)
    try:
        value = _version(await request.json()) if action == "policy_version" else None
    except ValueError as error:
        return JSONResponse({"error": f'the body must be as in {{"version": 3}}: {error}'}, 400)
    try:
        return JSONResponse(total(await acall(request.app.state.engine_client, action, value)))
    except RouteLakeError as error:
        return JSONResponse({"error": str(error)}, 503)


def _version(body: Any) -> int | None:
    if not isinstance(body, dict) or "version" not in body:
        raise ValueError("it has no version")
    return None if body["version"] is None else validation.whole_number("version", body["version"])


class _AddOurMetrics:
    """To the text of /metrics. A collector would not do: with several API servers, each scrape makes a new registry."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._latest: dict[str, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].endswith("/metrics"):
            await self._app(scope, receive, send)
            return
        with suppress(Exception):  # vLLM's own figures matter most when its engine is in trouble
            async with asyncio.timeout(_SCRAPE_SECONDS):
                self._latest = total(await acall(scope["app"].state.engine_client, "stats"))
        ours = b""

        async def send_with_ours(message: Message) -> None:
            nonlocal ours
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if message["status"] == 200 and headers.get("content-type", "").startswith("text/plain"):
                    ours = generate_latest(self)
                    del headers["content-length"]
            elif not message.get("more_body"):
                message["body"] = message.get("body", b"") + ours
            await send(message)

        plain = [header for header in scope["headers"] if header[0] != b"accept-encoding"]
        await self._app({**scope, "headers": plain}, receive, send_with_ours)

    def collect(self) -> Iterator[Metric]:
        for name, value in self._latest.items():
            family = CounterMetricFamily if METRICS[name].kind == "counter" else GaugeMetricFamily
            yield family(PREFIX + name, METRICS[name].help, value)
