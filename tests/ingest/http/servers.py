"""A stand-in for an engine's server, and a way to run any ASGI app on loopback."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route


class Engine:
    """Answers every request with `body`, and keeps what it was asked."""

    def __init__(self, body=b"{}"):
        self.body, self.status, self.kind = body, 200, "application/json"
        self.requests = []
        self.release, self.hung_up = threading.Event(), threading.Event()
        routes = [
            Route("/stream/generate", self._stream, methods=["POST"]),
            Route("/slow/generate", self._slow, methods=["POST"]),
            Route("/{path:path}", self._answer, methods=["GET", "POST"]),
        ]
        self.app = Starlette(routes=routes)

    async def _answer(self, request):
        self.requests.append((request.scope, await request.body()))
        return Response(self.body, self.status, {"x-engine": "yes"}, self.kind)

    async def _stream(self, request):
        async def events():
            yield b"data: 1\n\n"
            await asyncio.to_thread(self.release.wait, 30)
            yield b"data: 2\n\n" if self.release.is_set() else b"the first event was held back"

        return StreamingResponse(events(), media_type="text/event-stream")

    async def _slow(self, request):
        self.release.set()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.hung_up.set()
        return Response()


@contextmanager
def serve(app):
    """Yield the URL. Leaving the block shuts the server down as a signal would."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)
