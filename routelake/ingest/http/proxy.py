"""An ASGI app that hands every request to one server, and its reply back, both as streams."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable

import httpx
from starlette.requests import ClientDisconnect, Request

from routelake.errors import InputError
from routelake.ingest.http.asgi import ROUTES_WITH_ROUTING, Receive, Scope, Send, posts_to, send_error
from routelake.ingest.http.headers import PREFIX

logger = logging.getLogger("routelake")

_CONNECT_SECONDS = 10.0  # there is no other time limit: a rollout takes as long as it takes
_HOP_HEADERS = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade", b"host", b"expect"),
}


class Forwarder:
    def __init__(self, upstream: str) -> None:
        try:
            self._url = httpx.URL(upstream)
        except httpx.InvalidURL as error:
            raise InputError("--upstream is not a URL such as http://127.0.0.1:8000") from error
        if self._url.userinfo or self._url.query:
            raise InputError("--upstream takes no password or query: each caller's own authorisation is passed on")
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise InputError("--upstream is not a URL such as http://127.0.0.1:8000")
        self._base = self._url.raw_path.rstrip(b"/").removesuffix(b"/v1")  # callers bring their own /v1
        # A bare transport keeps no cookies, follows no redirect, reads no proxy settings and logs no URL. Connections
        # are not reused: a server may close an idle one just as a request, which cannot be repeated, goes out on it.
        self._transport = httpx.AsyncHTTPTransport(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await self._transport.aclose()
            await send({"type": "lifespan.shutdown.complete"})
            return
        sent = asyncio.Event()

        async def content() -> AsyncIterator[bytes]:
            async for chunk in Request(scope, receive).stream():
                yield chunk
            sent.set()

        async def hang_up_with_the_caller() -> None:
            """So that the engine stops generating."""
            await sent.wait()
            while (await receive())["type"] != "http.disconnect":
                pass
            forwarding.cancel()

        has_body = any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"])
        if not has_body:
            sent.set()
        forwarding = asyncio.create_task(self._forward(scope, content() if has_body else None, send))
        watching = asyncio.create_task(hang_up_with_the_caller())
        try:
            await asyncio.wait([forwarding])
        finally:
            watching.cancel()
            forwarding.cancel()
        if not forwarding.cancelled():
            forwarding.result()

    async def _forward(self, scope: Scope, content: AsyncIterator[bytes] | None, send: Send) -> None:
        if not scope["raw_path"].startswith(b"/"):
            return await send_error(send, 400, "the request's target must be a path")
        headers = [header for header in _end_to_end(scope["headers"]) if not header[0].startswith(PREFIX)]
        if posts_to(scope, ROUTES_WITH_ROUTING):
            headers = [header for header in headers if header[0] != b"accept-encoding"]
            headers.append((b"accept-encoding", b"identity"))
        target = self._base + scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        extensions = {"timeout": {"connect": _CONNECT_SECONDS}, "target": target}
        request = httpx.Request(scope["method"], self._url, headers=headers, content=content, extensions=extensions)
        try:
            response = await self._transport.handle_async_request(request)
        except ClientDisconnect:
            return None
        except httpx.TransportError as error:
            # Only the kind is told: the text of a protocol error may quote a header.
            cause = f"{self._url} did not answer ({type(error).__name__})"
            logger.warning("routelake: %s", cause)
            return await send_error(send, 502, cause)
        try:
            headers = _end_to_end(response.headers.raw)
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for chunk in response.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except httpx.TransportError as error:  # the server then drops the caller's connection, or answers 500
            logger.warning("routelake: %s broke off its reply (%s)", self._url, type(error).__name__)
            return None
        finally:
            await response.aclose()
        return await send({"type": "http.response.body", "body": b""})


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = [(name.lower(), value) for name, value in headers]
    named = {part.strip().lower() for name, value in lowered if name == b"connection" for part in value.split(b",")}
    return [header for header in lowered if header[0] not in _HOP_HEADERS | named]
