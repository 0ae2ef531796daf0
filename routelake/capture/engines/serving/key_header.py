"""Telling an HTTP caller the keys of its request, which the `branch` option may have changed."""

import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

HEADER = b"x-routelake-keys"

_keys: ContextVar[list[str | None]] = ContextVar("routelake_keys")


def note_key(key: str | None) -> None:
    """Call it for each request that the engine takes, with None for one that is not stored."""
    _keys.get([]).append(key)


class KeyHeader:
    """An ASGI middleware. A stream may begin before the engine has its request, and is held back until then."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        keys: list[str | None] = []
        held: list[Any] | None = []

        async def send_with_keys(message: Any) -> None:
            nonlocal held
            if held is None:
                return await send(message)
            held.append(message)
            if len(held) > 1 and (keys or not message.get("more_body")):
                (start, *chunks), held = held, None
                stored = [key for key in keys if key is not None]
                ours = [(HEADER, json.dumps(stored).encode())] if stored else []
                for each in ({**start, "headers": [*start.get("headers", ()), *ours]}, *chunks):
                    await send(each)
            return None

        token = _keys.set(keys)
        try:
            return await self._app(scope, receive, send_with_keys)
        finally:
            _keys.reset(token)
