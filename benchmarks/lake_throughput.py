"""Writing and reading on MinIO, against one .npy object for each request on 16 threads.

python -m benchmarks.lake_throughput [short|long|one]...

Every row is measured on loopback and through the delaying proxy. The two sides take turns at going first.
"""

import io
import os
import pickle
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np

import routelake
from benchmarks.common import GRANITE, LINKS, minio, save, spread, trace
from tests import s3_server

ROUNDS = 5


class NpyObjects:
    """The baseline. It stores the experts alone, checks nothing, and its client is already connected."""

    def __init__(self):
        self.s3 = s3_server.client(os.environ["AWS_ENDPOINT_URL"], max_pool_connections=16)
        self.pool = ThreadPoolExecutor(16)

    def put(self, key, experts):
        file = io.BytesIO()
        np.save(file, experts)
        self.s3.put_object(Bucket=s3_server.BUCKET, Key=key, Body=file.getvalue())

    def get(self, key):
        return np.load(io.BytesIO(self.s3.get_object(Bucket=s3_server.BUCKET, Key=key)["Body"].read()))


def short_requests():
    """32 copies of the trace. Each has groups of its own, so no row group holds a rollout twice."""
    return [rollout | {"group": f"{copy:02d}-{rollout['group']}"} for copy in range(32) for rollout in trace()]


def long_requests(count=128, size=8192):
    """Stretches of the trace's rollouts, end to end."""
    experts = np.concatenate([rollout["experts"] for rollout in trace()])
    token_ids = np.concatenate([rollout["token_ids"] for rollout in trace()])
    starts = np.random.default_rng(0).integers(len(experts) - size, size=count)
    return [
        {"token_ids": token_ids[at : at + size], "experts": experts[at : at + size - 1], "prompt_tokens": 1024}
        for at in starts
    ]


def timed(work):
    begun = time.perf_counter()
    result = work()
    return time.perf_counter() - begun, result


def write(url, ids, requests):
    with routelake.Lake(url).create_run("run", GRANITE, rollup_labels=["domain"]).writer() as writer:
        for request_id, request in zip(ids, requests, strict=True):
            writer.append(request_id, **request, step=0, policy_version=0)


def in_turns(number, works):
    """The seconds and the result of each work, by name. Odd rounds go backwards."""
    return {name: timed(works[name]) for name in list(works)[:: -1 if number % 2 else 1]}


def one_round(number, bucket, npy, requests, wide):
    prefix = uuid.uuid4().hex
    ids = [f"request-{number}" for number in range(len(requests))]
    keys, url = [f"{prefix}/{request_id}.npy" for request_id in ids], f"{bucket}/{prefix}/lake"
    puts = {
        "put lake": lambda: write(url, ids, requests),
        "put uint8": lambda: list(npy.pool.map(npy.put, keys, (request["experts"] for request in requests))),
    }
    if wide:
        puts["put int32"] = lambda: list(npy.pool.map(npy.put, (f"{key}32" for key in keys), wide))
    gets = {
        "get lake": lambda: routelake.Lake(url).run("run").get_many(ids),
        "get uint8": lambda: list(npy.pool.map(npy.get, keys)),
    }
    done = in_turns(number, puts) | in_turns(number, gets)
    pairs = zip(done["get lake"][1], done["get uint8"][1], strict=True)
    assert all(np.array_equal(ours.experts[:-1], theirs) for ours, theirs in pairs)
    return {name: seconds for name, (seconds, _) in done.items()}


def many(bucket, npy, requests, with_int32):
    wide = [request["experts"].astype(np.int32) for request in requests] if with_int32 else None
    one_round(0, bucket, npy, requests[:16], None)
    rounds = [one_round(number, bucket, npy, requests, wide) for number in range(ROUNDS)]
    tokens = sum(len(request["token_ids"]) for request in requests)
    rate = {name: tokens / median(each[name] for each in rounds) / 1e6 for name in rounds[0]}
    rows = []
    for name in [name for name in rate if "lake" not in name]:
        ours = f"{name.split()[0]} lake"
        ratios = spread([each[name] / each[ours] for each in rounds])
        rows.append({"what": name, "unit": "M tokens/s", "lake": rate[ours], "baseline": rate[name], **ratios})
    return rows


def one(bucket, npy):
    """Each request is read for the first time, from a run that is open and whose catalog is loaded."""
    requests = long_requests(64)
    ids = [f"request-{number}" for number in range(len(requests))]
    url = f"{bucket}/{uuid.uuid4().hex}"
    write(url, ids, requests)
    list(npy.pool.map(npy.put, ids, (request["experts"] for request in requests)))
    lake, calls = routelake.Lake(url), []
    run = lake.run("run")
    run.request_ids()
    lake._store._client.meta.events.register(
        "after-call.s3", lambda model, parsed, **_: calls.append((model.name, parsed.get("ContentLength", 0)))
    )
    ours, theirs, gets, lists = [], [], [], []
    for number, request_id in enumerate(ids):
        calls.clear()
        done = in_turns(number, {"lake": partial(run.get, request_id), "npy": partial(npy.get, request_id)})
        ours.append(done["lake"][0] * 1e3)
        theirs.append(done["npy"][0] * 1e3)
        gets.append(sum(name == "GetObject" for name, _ in calls))
        lists.append(len(calls) - gets[-1])

    by_plan, beside_plans = [], []
    for number, plan in enumerate(run.locate(ids)):
        sent = pickle.dumps([plan])
        works = {
            "plan": lambda sent=sent: routelake.fetch(pickle.loads(sent)),
            "npy": partial(npy.get, plan.request_id),
        }
        done = in_turns(number, works)
        assert np.array_equal(done["plan"][1][0].experts[:-1], done["npy"][1])
        by_plan.append(done["plan"][0] * 1e3)
        beside_plans.append(done["npy"][0] * 1e3)

    def fetched(layers):
        opened = lake.run("run")
        calls.clear()
        opened.get_many(ids, layers)
        return sum(size for _, size in calls) / 1e6

    quarter, whole = max(fetched(range(first, first + 6)) for first in range(0, 24, 6)), fetched(None)
    return [
        {
            "what": "one request",
            "unit": "ms",
            "lake": median(ours),
            "baseline": median(theirs),
            **spread(np.divide(ours, theirs).tolist()),
        },
        {
            "what": "one request from its plan",
            "unit": "ms",
            "lake": median(by_plan),
            "baseline": median(beside_plans),
            **spread(np.divide(by_plan, beside_plans).tolist()),
        },
        {"what": "one request", "unit": "GetObject calls at most", "lake": max(gets), "baseline": 1},
        {"what": "one request", "unit": "listings at most", "lake": max(lists), "baseline": 0},
        {
            "what": "the largest quarter of the layers",
            "unit": "MB",
            "lake": quarter,
            "baseline": whole,
            "ratio": quarter / whole,
        },
    ]


CASES = {
    "short": lambda bucket, npy: many(bucket, npy, short_requests(), with_int32=False),
    "long": lambda bucket, npy: many(bucket, npy, long_requests(), with_int32=True),
    "one": one,
}


def main(parts):
    for part in parts or CASES:
        rows = []
        for link, through in LINKS.items():
            with minio() as bucket, through():
                rows += [{"link": link, **row} for row in CASES[part](bucket, NpyObjects())]
        save(f"lake_throughput_{part}", rows)


if __name__ == "__main__":
    main(sys.argv[1:])
