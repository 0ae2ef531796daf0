"""ASGI's types, and what the middleware and the proxy both need to know of a request."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

ROUTES_WITH_ROUTING = ("/chat/completions", "/v1/completions", "/generate")
ROUTES_WITHOUT_ROUTING = ("/v1/responses", "/v1/messages")  # they generate too


def posts_to(scope: Scope, routes: tuple[str, ...]) -> bool:
    return scope["type"] == "http" and scope["method"] == "POST" and str(scope["path"]).rstrip("/").endswith(routes)


async def send_error(send: Send, status: int, message: str) -> None:
    """In the shape that the `openai` client reads."""
    body = json.dumps({"error": {"message": f"routelake: {message}", "type": "routelake", "code": status}}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
