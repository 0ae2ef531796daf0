"""An ASGI middleware that stores each reply's routing, and sends its key in its place."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from routelake import validation
from routelake.engine_log import log_through
from routelake.errors import InputError, RouteLakeError
from routelake.ingest.engines.choice import member
from routelake.ingest.http.asgi import (
    ROUTES_WITH_ROUTING,
    ROUTES_WITHOUT_ROUTING,
    App,
    Message,
    Receive,
    Scope,
    Send,
    posts_to,
    send_error,
)
from routelake.ingest.http.exchange import Exchange, with_error
from routelake.ingest.http.headers import flag, integer, read_tags
from routelake.ingest.http.reply_storer import ReplyStorer
from routelake.ingest.replies import UNROUTED_API
from routelake.ingest.runs import open_run
from routelake.ingest.tally import Tally, logger
from routelake.lake.run import Run
from routelake.models.config import read_shape

DEFAULT_TIMEOUT = 30.0


@dataclass(frozen=True)
class MiddlewareStats:
    stored_replies: int
    unstored_replies: int
    missing_rows: int  # of the stored replies


class RoutingMiddleware:
    """For vLLM's `--middleware routelake.ingest.RoutingMiddleware`, or around any ASGI app.

    What is not given here comes from the environment: ROUTELAKE_LAKE, ROUTELAKE_RUN and ROUTELAKE_MODEL for the run,
    and for each other keyword its name in capitals, as in ROUTELAKE_ONLY_LAST_TURN.
    """

    def __init__(
        self,
        app: App,
        *,
        run: Run | None = None,
        wait: bool | None = None,
        timeout: float | None = None,
        only_last_turn: bool | None = None,
        max_bytes: int | None = None,
        host_cache: bool | None = None,
        branch: bool | None = None,
    ) -> None:
        # Nothing may raise here: Starlette builds its middleware at the first event, and uvicorn takes an error at
        # that point for an app without a lifespan, and serves on.
        self.app = app
        self._run = run
        self._given = {
            "wait": wait,
            "timeout": timeout,
            "only_last_turn": only_last_turn,
            "max_bytes": max_bytes,
            "host_cache": host_cache,
            "branch": branch,
        }
        self._storer: ReplyStorer | None = None
        self._opening = asyncio.Lock()
        self._failures = Tally()
        self._stored: Counter[str] = Counter()

    @property
    def stats(self) -> MiddlewareStats:
        failures = sum(self._failures.counts().values())
        return MiddlewareStats(self._stored["replies"], failures, self._stored["missing_rows"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if posts_to(scope, ROUTES_WITHOUT_ROUTING):
            return await self.app(scope, receive, partial(self._send_unrouted, send))
        if not posts_to(scope, ROUTES_WITH_ROUTING):
            return await self.app(scope, receive, send)
        try:
            tags = read_tags(scope["headers"])
        except InputError as error:  # before the engine spends anything on it
            return await send_error(send, 400, str(error))
        exchange = Exchange(partial(self._open, scope), self._failures, tags, receive, send)
        try:
            return await self.app(scope, exchange.receive, exchange.send)
        finally:
            await exchange.end_stream()

    async def _send_unrouted(self, send: Send, message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            message = with_error(message, InputError(UNROUTED_API), self._failures)
        await send(message)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        startup = [await receive()]
        try:
            await self._open(scope)
        except RouteLakeError as error:
            return await send({"type": "lifespan.startup.failed", "message": f"routelake: {error}"})

        async def replay() -> Message:
            return startup.pop() if startup else await receive()

        async def flush_first(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown") and self._storer:
                storer, self._storer = self._storer, None
                if (stats := self.stats).unstored_replies or stats.missing_rows:
                    summary = "routelake: in all, %d replies were stored and %d were not; %d rows are missing"
                    logger.warning(summary, stats.stored_replies, stats.unstored_replies, stats.missing_rows)
                try:
                    await asyncio.to_thread(storer.close)
                except RouteLakeError as error:
                    message = {"type": "lifespan.shutdown.failed", "message": f"routelake: {error}"}
            await send(message)

        return await self.app(scope, replay, flush_first)

    async def _open(self, scope: Scope) -> ReplyStorer:
        """At start-up; or with the first reply, under a server that sends no lifespan events."""
        async with self._opening:
            if self._storer is None:
                if (vllm := logging.getLogger("vllm")).handlers:
                    log_through(vllm)
                self._storer = await asyncio.to_thread(self._new_storer, member(scope, "app", "state", "args", "model"))
            return self._storer

    def _new_storer(self, served_model: Any) -> ReplyStorer:
        def setting(name: str, read: Callable[[str, str], Any], default: Any) -> Any:
            variable = f"ROUTELAKE_{name.upper()}"
            if self._given.get(name) is not None:
                return self._given[name]
            return read(variable, text) if (text := os.environ.get(variable, "").strip()) else default

        options = {
            "wait": setting("wait", flag, True),
            "timeout": validation.seconds("timeout", setting("timeout", _number, DEFAULT_TIMEOUT)),
            "only_last_turn": setting("only_last_turn", flag, False),
            "max_bytes": setting("max_bytes", integer, None),
            "host_cache": setting("host_cache", flag, False),
            "branch": setting("branch", flag, False),
            "counts": self._stored,
        }
        if self._run:
            return ReplyStorer(self._run, **options)
        lake, name, model = (setting(name, validation.text, None) for name in ("lake", "run", "model"))
        if not lake or not name:
            raise InputError("set ROUTELAKE_LAKE to a folder or URL, and ROUTELAKE_RUN to the run's name")
        if not model and isinstance(served_model, str):
            with suppress(RouteLakeError):  # a run that exists can do without a config that we cannot read
                read_shape(served_model)
                model = served_model
        return ReplyStorer(open_run(lake, name, model, "set ROUTELAKE_MODEL"), **options)


def _number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{name} must be a number of seconds, not {text!r}") from None
