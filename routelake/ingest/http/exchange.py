"""One request and its reply, on their way through the middleware."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from routelake.errors import InputError, RouteLakeError
from routelake.ingest.http.asgi import Message, Receive, Send
from routelake.ingest.http.headers import ERROR_HEADER
from routelake.ingest.http.reply_storer import ReplyStorer
from routelake.ingest.http.stream_tap import StreamTap
from routelake.ingest.prepared_append import Tags
from routelake.ingest.tally import Tally

_MAX_REQUEST_BYTES = 16 << 20  # a million token ids; a larger request holds images
_LENGTH_HEADERS = (b"content-length", b"transfer-encoding")
_STREAM_ENDS = (b"[DONE]\n\n", b"[DONE]\r\n\r\n")


class Exchange:
    """A JSON reply is held until it is whole. A stream goes through as it comes, but its end waits for the lake."""

    def __init__(
        self,
        open_storer: Callable[[], Awaitable[ReplyStorer]],
        failures: Tally,
        tags: Tags,
        receive: Receive,
        send: Send,
    ) -> None:
        self._open_storer = open_storer
        self._failures = failures
        self._tags = tags
        self._receive = receive
        self._send = send
        self._request: list[bytes] = []
        self._request_room = _MAX_REQUEST_BYTES
        self._held: tuple[Message, ReplyStorer] | None = None  # a JSON reply's start
        self._chunks: list[bytes] = []
        self._size = 0
        self._stream: tuple[StreamTap, ReplyStorer] | None = None
        self._storing_stream: asyncio.Task[bytes] | None = None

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
            await self._start(message)
        elif self._held:
            await self._hold(message, *self._held)
        else:
            if self._stream and (trailer := await self._tap(message, *self._stream)):
                message = {**message, "body": bytes(message.get("body", b"")) + trailer}
            await self._send(message)

    async def end_stream(self) -> bytes:
        """Also where the caller hangs up, as one may on the event that holds the routing."""
        if self._stream:
            self._storing_stream, self._stream = asyncio.create_task(self._store_stream(*self._stream)), None
        return await asyncio.shield(self._storing_stream) if self._storing_stream else b""

    async def _start(self, start: Message) -> None:
        headers = {name.lower(): value.lower() for name, value in start.get("headers", ())}
        kind = headers.get(b"content-type", b"")
        if start["status"] != 200:
            return await self._send(start)
        try:
            storer = await self._open_storer()
            if headers.get(b"content-encoding", b"identity") != b"identity":
                raise InputError("the reply is compressed already: put the compression outside this middleware")
            if kind.startswith(b"application/json"):
                storer.check_size(int(headers.get(b"content-length", 0)))
                self._held = start, storer
                return None
            if not kind.startswith(b"text/event-stream"):
                raise InputError(f"the reply is neither JSON nor server-sent events, but {kind.decode('latin1')!r}")
            self._stream = StreamTap(), storer
        except Exception as error:
            start = with_error(start, error, self._failures)
        return await self._send(start)

    async def _hold(self, message: Message, start: Message, storer: ReplyStorer) -> None:
        more = message.get("more_body", False)
        self._chunks.append(message.get("body", b""))
        self._size += len(self._chunks[-1])
        if more and self._size <= storer.max_bytes:
            return
        self._held, chunks, self._chunks = None, self._chunks, []
        try:
            storer.check_size(self._size)
            chunks = [await storer.store(chunks, self._request, self._tags)]
        except Exception as error:  # whatever went wrong, the caller gets the engine's reply
            await self._send(with_error(start, error, self._failures))
        else:
            headers = [header for header in start.get("headers", ()) if header[0].lower() not in _LENGTH_HEADERS]
            await self._send({**start, "headers": [*headers, (b"content-length", b"%d" % len(chunks[0]))]})
        for number, chunk in enumerate(chunks, 1):
            await self._send({"type": "http.response.body", "body": chunk, "more_body": more or number < len(chunks)})

    async def _tap(self, message: Message, tap: StreamTap, storer: ReplyStorer) -> bytes:
        chunk = bytes(message.get("body", b""))
        try:
            if tap.add(chunk):
                await asyncio.to_thread(tap.parse)
            storer.check_size(tap.held_bytes)
        except Exception as error:
            self._stream = None
            _count(error, self._failures)
        return await self.end_stream() if chunk.endswith(_STREAM_ENDS) or not message.get("more_body") else b""

    async def _store_stream(self, tap: StreamTap, storer: ReplyStorer) -> bytes:
        try:
            return await storer.store(tap, self._request, self._tags)
        except Exception as error:  # the headers have gone, so only the log can tell
            _count(error, self._failures)
            return b""


def with_error(start: Message, error: Exception, failures: Tally) -> Message:
    """Count a reply that is not stored, and say why in its headers."""
    return {**start, "headers": [*start.get("headers", ()), (ERROR_HEADER, _count(error, failures).encode())]}


def _count(error: Exception, failures: Tally) -> str:
    cause = str(error) if isinstance(error, RouteLakeError) else repr(error)
    line = re.sub("[^ -~]", lambda found: found[0].encode("unicode_escape").decode(), cause)[:1000].strip()
    # One that names no request is a kind of its own, so that a flood of one fault does not hide another.
    kind = type(error).__name__ if re.search("[0-9'\"]", line) else line
    failures.add(kind, f"a reply's routing was not stored: {line}")
    return line
