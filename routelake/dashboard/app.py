"""The dashboard's routes."""

import asyncio
import io
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from routelake.dashboard import placement, queries
from routelake.dashboard.charts import Answer, Canceller, Charts
from routelake.dashboard.guard import Guard
from routelake.dashboard.live import LiveLake, LiveRun
from routelake.dashboard.metrics import Gauges
from routelake.dashboard.sandbox import Limits, Result, Sandbox
from routelake.dashboard.vocabulary import Vocabulary, of_model
from routelake.errors import InputError, NotFoundError, RouteLakeError
from routelake.lake.lake import Lake
from routelake.query import results

Value = TypeVar("Value")

_STATIC = Path(__file__).parent / "static"
_PLOTLY = str(files("plotly").joinpath("package_data", "plotly.min.js"))
_MAX_QUERY_BYTES = 1 << 20
_WATCH_SECONDS = 0.1
_ANY_AGE = float("inf")


@dataclass(frozen=True)
class Options:
    token: str | None = None
    hosts: Collection[str] = ()  # besides loopback
    vocabulary: Vocabulary | None = None  # for the runs whose model's own is not at hand
    limits: Limits = field(default_factory=Limits)


def create_app(lake: Lake, options: Options) -> Starlette:
    api = _Api(lake, options)
    routes = [
        Route("/", lambda request: FileResponse(_STATIC / "index.html")),
        Route("/api/lake", api.lake),
        Route("/api/charts/placement", api.placement),
        Route("/api/charts/{name}", api.chart),
        Route("/api/sql", api.sql, methods=["POST"]),
        Route("/metrics", api.metrics),
        Route("/plotly.min.js", lambda request: FileResponse(_PLOTLY, headers={"cache-control": "max-age=86400"})),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, options.token, options.hosts)],
        exception_handlers={RouteLakeError: _explain},
        lifespan=api.lifespan,
    )


class _Api:
    def __init__(self, lake: Lake, options: Options) -> None:
        self._options = options
        self._live = LiveLake(lake)
        self._charts = Charts(self._live)
        self._sandbox = Sandbox(lake.url, options.limits)

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        canceller = Canceller()
        opening = asyncio.ensure_future(run_in_threadpool(self._open_runs, canceller))
        yield
        canceller.cancel()
        self._sandbox.close()
        await opening

    def _open_runs(self, canceller: Canceller) -> None:
        """A large run's catalog takes many seconds to read, which need not wait for the first page."""
        with suppress(RouteLakeError):  # that page will say what is wrong
            for name in ("runs", "alerts"):
                self._charts.answer(queries.build(name, {}), canceller)

    def lake(self, request: Request) -> Response:
        """What a page polls."""
        runs = self._live.look()
        return _json(
            {
                "name": _without_password(self._live.url),
                "now": time.time(),
                "runs": [_describe(each) for each in runs.found.values()],
                "unreadable": {name: str(error) for name, error in runs.unreadable.items()},
            }
        )

    def metrics(self, request: Request) -> Response:
        return Response(Gauges(self._charts, self._live.look().found).render(), media_type=CONTENT_TYPE_LATEST)

    async def chart(self, request: Request) -> Response:
        name, arguments, canceller = request.path_params["name"], dict(request.query_params), Canceller()
        as_csv = arguments.pop("format", None) == "csv"
        query = queries.build(name, arguments)

        def respond() -> Response:
            answer = self._with_text(self._charts.answer(query, canceller), query)
            if as_csv:
                return _csv(answer, name)
            everywhere = self._live.look(_ANY_AGE).unreadable  # each page names these at its top
            unreadable = {run: cause for run, cause in answer.unreadable.items() if run not in everywhere}
            return _json(vars(answer) | {"query": query.shown, "unreadable": unreadable})

        return await _while_connected(request, respond, canceller.cancel)

    async def placement(self, request: Request) -> Response:
        arguments, canceller = dict(request.query_params), Canceller()
        as_csv = arguments.pop("format", None) == "csv"
        values = queries.parse(arguments)

        def respond() -> Response:
            answer = placement.what_if(self._live, values, canceller)
            command = placement.command(_without_password(self._live.url), values)
            return _csv(answer, "placement") if as_csv else _json(vars(answer) | {"query": command})

        return await _while_connected(request, respond, canceller.cancel)

    async def sql(self, request: Request) -> Response:
        body, cancelled = b"", threading.Event()
        async for chunk in request.stream():
            if len(body := body + chunk) > _MAX_QUERY_BYTES:
                raise InputError(f"a query may have up to {_MAX_QUERY_BYTES:,} bytes")

        def respond() -> Response:
            result = self._sandbox.run(body.decode(errors="replace"), cancelled.is_set)
            if request.query_params.get("format") == "csv":
                return _csv(result, "result")
            rows = [[_cell(value) for value in row] for row in result.rows]
            return _json(vars(result) | {"rows": rows})

        return await _while_connected(request, respond, cancelled.set)

    def _with_text(self, answer: Answer, query: queries.Query) -> Answer:
        """Add a column with each token's text."""
        if "token_id" not in answer.columns:
            return answer
        words = of_model(self._live.find(query.runs[0], _ANY_AGE).run.model) or self._options.vocabulary
        ids = [row[answer.columns.index("token_id")] for row in answer.rows]
        if words is None:
            texts: list[str | None] = [None] * len(ids)
        else:
            texts = words.in_sequence(ids) if query.request is not None else words.apart(ids)
        return Answer([*answer.columns, "text"], [(*row, text) for row, text in zip(answer.rows, texts, strict=True)])


async def _while_connected(request: Request, work: Callable[[], Value], cancel: Callable[[], None]) -> Value:
    """Do the work in a thread, and cancel it if the page moves on."""
    task = asyncio.ensure_future(run_in_threadpool(work))
    while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
        if await request.is_disconnected():
            cancel()
    return task.result()


def _describe(live: LiveRun) -> dict[str, object]:
    manifest = live.tables.snapshot.manifest
    return asdict(manifest.shape) | {
        "name": manifest.name,
        "uid": manifest.uid,
        "model": manifest.model,
        "ranked": manifest.ranked,
        "finished": live.tables.snapshot.state.finished,
        "attempt": live.tables.snapshot.attempt,
        "audit_of": manifest.metadata.get("audit_of"),
        "version": live.version,
        "renewal": live.renewal,
    }


def _without_password(url: str) -> str:
    scheme, separator, rest = url.partition("://")
    return scheme + separator + rest.rpartition("@")[2]


def _cell(value: object) -> object:
    """JavaScript would round a long decimal, or an integer beyond 2^53, and JSON has no NaN."""
    if isinstance(value, Decimal) and Decimal(repr(float(value))) != value:
        return str(value)
    if isinstance(value, int | float) and not abs(value) < 2**53:
        return str(value)
    return results.to_json(value) if isinstance(value, dict | list | tuple) else value


def _json(content: object) -> Response:
    return Response(results.to_json(content), media_type="application/json")


def _csv(answer: Answer | Result, name: str) -> Response:
    text = io.StringIO()
    results.write_csv(answer.columns, answer.rows, text)
    headers = {"content-disposition": f'attachment; filename="{name}.csv"'}
    return Response(text.getvalue(), media_type="text/csv", headers=headers)


def _explain(request: Request, error: Exception) -> Response:
    status = 404 if isinstance(error, NotFoundError) else 400 if isinstance(error, InputError) else 503
    return JSONResponse({"error": str(error)}, status)
