"""An ASGI middleware that stores each reply's routing, and sends its key in its place."""

import asyncio
import json
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from routelake import validation
from routelake.errors import InputError, RouteLakeError
from routelake.ingest.engines.choice import STREAMED, member
from routelake.ingest.http.headers import ERROR_HEADER, flag, integer, read_tags
from routelake.ingest.http.reply_storer import ReplyStorer
from routelake.ingest.prepared_append import Tags
from routelake.ingest.runs import open_run
from routelake.lake.run import Run
from routelake.models.config import read_shape

Message = MutableMapping[str, Any]
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

logger = logging.getLogger("routelake")

DEFAULT_TIMEOUT = 30.0
_ROUTES = ("/chat/completions", "/v1/completions", "/generate")
_MAX_REQUEST_BYTES = 16 << 20  # a million token ids; a larger request holds images
_WARNING_SECONDS = 10.0
_LENGTH_HEADERS = (b"content-length", b"transfer-encoding")


def is_generation(scope: Scope) -> bool:
    return scope["type"] == "http" and scope["method"] == "POST" and str(scope["path"]).rstrip("/").endswith(_ROUTES)


async def send_error(send: Send, status: int, message: str) -> None:
    """In the shape that the `openai` client reads."""
    body = json.dumps({"error": {"message": f"routelake: {message}", "type": "routelake", "code": status}}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class RoutingMiddleware:
    """For vLLM's `--middleware routelake.ingest.RoutingMiddleware`, or around any ASGI app.

    What is not given here comes from the environment: ROUTELAKE_LAKE, ROUTELAKE_RUN and ROUTELAKE_MODEL for the run,
    and ROUTELAKE_WAIT, ROUTELAKE_TIMEOUT, ROUTELAKE_ONLY_LAST_TURN and ROUTELAKE_MAX_BYTES.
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
    ) -> None:
        # Nothing may raise here: Starlette builds its middleware at the first event, and uvicorn takes an error at
        # that point for an app without a lifespan, and serves on.
        self.app = app
        self._run = run
        self._given = {"wait": wait, "timeout": timeout, "only_last_turn": only_last_turn, "max_bytes": max_bytes}
        self._storer: ReplyStorer | None = None
        self._opening = asyncio.Lock()
        self._warned: dict[str, tuple[float, int]] = {}  # by kind: when, and how many were held back since

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if not is_generation(scope):
            return await self.app(scope, receive, send)
        try:
            tags = read_tags(scope["headers"])
        except InputError as error:  # before the engine spends anything on it
            return await send_error(send, 400, str(error))
        exchange = _Exchange(self, scope, tags, receive, send)
        return await self.app(scope, exchange.receive, exchange.send)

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

    def _warn(self, kind: str, message: str) -> None:
        """A server that is set up wrongly fails on every reply, so the log gets a few of them and a count."""
        last, held_back = self._warned.get(kind, (-_WARNING_SECONDS, 0))
        if time.monotonic() - last < _WARNING_SECONDS:
            self._warned[kind] = last, held_back + 1
        else:
            self._warned[kind] = time.monotonic(), 0
            more = f" (and {held_back} more since the last warning)" if held_back else ""
            logger.warning("routelake: a reply's routing was not stored: %s%s", message, more)


class _Exchange:
    """One request and its reply. A JSON reply is held until it is whole; any other goes through as it comes."""

    def __init__(self, owner: RoutingMiddleware, scope: Scope, tags: Tags, receive: Receive, send: Send) -> None:
        self._owner = owner
        self._scope = scope
        self._tags = tags
        self._receive = receive
        self._send = send
        self._request: list[bytes] = []
        self._request_room = _MAX_REQUEST_BYTES if scope["path"].rstrip("/").endswith("/generate") else 0
        self._held: tuple[Message, ReplyStorer] | None = None  # the reply's start
        self._chunks: list[bytes] = []
        self._size = 0

    async def receive(self) -> Message:
        message = await self._receive()
        if body := message.get("body"):
            self._request_room -= len(body)
            if self._request_room >= 0:
                self._request.append(body)
            else:
                self._request.clear()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            return await self._start(message)
        if self._held is None:
            return await self._send(message)
        (start, storer), more = self._held, message.get("more_body", False)
        self._chunks.append(message.get("body", b""))
        self._size += len(self._chunks[-1])
        if more and self._size <= storer.max_bytes:
            return None
        self._held, chunks, self._chunks = None, self._chunks, []
        try:
            storer.check_size(self._size)
            chunks = [await storer.store(chunks, self._request, self._tags)]
        except Exception as error:  # whatever went wrong, the caller gets the engine's reply
            await self._send(self._with_error(start, error))
        else:
            headers = [header for header in start.get("headers", ()) if header[0].lower() not in _LENGTH_HEADERS]
            await self._send({**start, "headers": [*headers, (b"content-length", b"%d" % len(chunks[0]))]})
        for number, chunk in enumerate(chunks, 1):
            await self._send({"type": "http.response.body", "body": chunk, "more_body": more or number < len(chunks)})
        return None

    async def _start(self, start: Message) -> None:
        headers = {name.lower(): value.lower() for name, value in start.get("headers", ())}
        kind = headers.get(b"content-type", b"")
        if kind.startswith(b"text/event-stream"):
            self._owner._warn("stream", STREAMED)
        if start["status"] != 200 or not kind.startswith(b"application/json"):
            return await self._send(start)
        try:
            storer = await self._owner._open(self._scope)
            storer.check_size(int(headers.get(b"content-length", 0)))
            if headers.get(b"content-encoding", b"identity") != b"identity":
                raise InputError("the reply is compressed already: put the compression outside this middleware")
        except Exception as error:
            return await self._send(self._with_error(start, error))
        self._held = start, storer
        return None

    def _with_error(self, start: Message, error: Exception) -> Message:
        cause = str(error) if isinstance(error, RouteLakeError) else repr(error)
        line = re.sub("[^ -~]", lambda found: found[0].encode("unicode_escape").decode(), cause)[:1000].strip()
        self._owner._warn(type(error).__name__, line)
        return {**start, "headers": [*start.get("headers", ()), (ERROR_HEADER, line.encode())]}


def _number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{name} must be a number of seconds, not {text!r}") from None
