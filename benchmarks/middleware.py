"""A reply of 8,192 tokens at 48 layers, over loopback HTTP: its size, and what the middleware and the proxy add.

python -m benchmarks.middleware
The engine is a stand-in that answers at once, so the figures hold no generation.
"""

import asyncio
import json
import multiprocessing
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import uvicorn

import routelake
from benchmarks.common import minio, save
from benchmarks.ingest import QWEN3, rollouts, vllm_reply
from routelake.ingest import RoutingMiddleware
from routelake.ingest.http.proxy import Forwarder

TOKENS, REQUESTS, WARM_UP = 8192, 40, 4


def run_server(listener, upstream, lake, wait):
    """With `upstream` a proxy, else the engine; with `lake`, behind the middleware. GET gives the loop's delays."""
    source = rollouts(QWEN3, TOKENS)
    bodies = {flag: [vllm_reply(n, *next(source), flag) for n in range(4)] for flag in (False, True)}
    delays = []

    async def engine(scope, receive, send):
        number, logprobs = json.loads((await receive())["body"])
        await answer(send, bodies[logprobs][number % 4])

    async def answer(send, body):
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    inner = Forwarder(upstream) if upstream else engine
    if lake:
        inner = RoutingMiddleware(inner, run=routelake.Lake(lake).create_run("r", QWEN3), wait=wait)

    async def app(scope, receive, send):
        if scope["method"] == "POST":
            return await inner(scope, receive, send)
        body = json.dumps(delays).encode()
        delays.clear()
        return await answer(send, body)

    async def tick():
        while True:
            begun = time.perf_counter()
            await asyncio.sleep(0.005)
            delays.append(time.perf_counter() - begun - 0.005)

    async def main():
        ticking = asyncio.create_task(tick())
        await uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning", ws="none")).serve([listener])
        ticking.cancel()

    asyncio.run(main())


@contextmanager
def server(upstream=None, lake=None, wait=True):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.get_context("spawn").Process(target=run_server, args=(listener, upstream, lake, wait))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.join()


def measure(url, logprobs):
    """One request at a time, until the client has parsed the reply."""
    seconds = []
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        for number in range(WARM_UP + REQUESTS):
            if number == WARM_UP:
                client.get("/")
            headers, begun = {"x-routelake-request-id": f"{logprobs}-{number}"}, time.perf_counter()
            reply = client.post("/v1/chat/completions", json=[number, logprobs], headers=headers)
            assert reply.json()["choices"] and "x-routelake-error" not in reply.headers
            seconds.append(time.perf_counter() - begun)
        delays = client.get("/").json()
    median, high = 1e3 * np.percentile(seconds[WARM_UP:], [50, 95])
    return {
        "reply_bytes": len(reply.content),
        "p50_ms": median,
        "p95_ms": high,
        "loop_delay_p99_ms": 1e3 * np.percentile(delays, 99),
        "loop_delay_max_ms": 1e3 * max(delays),
    }


def main():
    rows = []
    with ExitStack() as stack:
        folder, bucket = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(minio())
        engine = stack.enter_context(server())
        plain = {logprobs: measure(engine, logprobs) for logprobs in (False, True)}
        rows += [{"setup": "engine alone", "logprobs": logprobs, **plain[logprobs]} for logprobs in plain]
        for name, options in {
            "middleware, folder": {"lake": f"{folder}/a"},
            "middleware, MinIO": {"lake": f"{bucket}/a"},
            "middleware, MinIO, no wait": {"lake": f"{bucket}/b", "wait": False},
            "proxy, MinIO": {"lake": f"{bucket}/c", "upstream": engine},
        }.items():
            with server(**options) as url:
                for logprobs in plain:
                    row = measure(url, logprobs)
                    rows.append({"setup": name, "logprobs": logprobs, **row})
                    rows[-1]["added_ms"] = row["p50_ms"] - plain[logprobs]["p50_ms"]
    save("middleware", rows)


if __name__ == "__main__":
    main()
