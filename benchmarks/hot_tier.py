"""From the end of a request of 8,192 tokens to its routing in another process: python -m benchmarks.hot_tier

The lake is MinIO behind the delaying proxy. Without the tier the writer flushes at once, which is the lake at its best.
It runs itself again in a network namespace that has only loopback.
"""

import multiprocessing
import os
import sys
import time
from statistics import median

import numpy as np

import routelake
from benchmarks.common import GRANITE, delayed, minio, save, spread
from benchmarks.lake_throughput import long_requests
from tests import mooncake_server

ROUNDS = 21
CASES = ("told at the end", "already waiting", "told, after a new commit")


def read(pipe, url, tier):
    """It answers each key with the moment at which it had the routing."""
    runs = {side: routelake.Lake(url, hot_tier=hot_tier).run(side) for side, hot_tier in (("lake", ""), ("hot", tier))}
    for side, request_id in iter(pipe.recv, None):
        routing = runs[side].get(request_id, timeout=60)
        pipe.send((time.monotonic(), routing.experts[:-1]))


def hand_over(pipe, side, writer, case, request_id, request):
    """Milliseconds."""
    if case == "told, after a new commit":
        writer.annotate("another", reward=1.0)
        writer.flush()
    if case == "already waiting":
        pipe.send((side, request_id))
        time.sleep(np.random.uniform(0.5, 0.8))
    ended = time.monotonic()
    writer.append(request_id, **request)
    if side == "lake":
        writer.flush()  # the reader is told only then, so that it makes no look in vain
    if case != "already waiting":
        pipe.send((side, request_id))
    arrived, experts = pipe.recv()
    assert np.array_equal(experts, request["experts"])
    return (arrived - ended) * 1e3


def main():
    requests, rows = long_requests(ROUNDS + 1), []
    with minio() as url, delayed(), mooncake_server.Master() as master:
        lakes = {"lake": routelake.Lake(url, hot_tier=""), "hot": routelake.Lake(url, hot_tier=master.url)}
        writers = {side: lake.create_run(side, GRANITE).writer() for side, lake in lakes.items()}
        pipe, theirs = multiprocessing.Pipe()
        reader = multiprocessing.get_context("spawn").Process(target=read, args=(theirs, url, master.url), daemon=True)
        reader.start()
        for case in CASES:
            times = {side: [] for side in writers}
            for number, request in enumerate(requests):
                for side in list(writers)[:: -1 if number % 2 else 1]:
                    times[side].append(hand_over(pipe, side, writers[side], case, f"{case} {number}", request))
            hot, lake = times["hot"][1:], times["lake"][1:]  # the first connects
            figures = {"hot_ms": median(hot), "lake_ms": median(lake), **spread(np.divide(hot, lake).tolist())}
            rows.append({"reader": case, **figures})
        pipe.send(None)
        for writer in writers.values():
            writer.close()
    save("hot_tier", rows)


if __name__ == "__main__":
    if not mooncake_server.IS_ISOLATED:
        command = mooncake_server.only_loopback(sys.executable, "-m", "benchmarks.hot_tier")
        os.execvp(command[0], command)
    main()
