"""The calls to S3 of one training step with 256 writers and 128 readers, on Ray against MinIO, and their cost a day.

    python -m benchmarks.lake_fleet

Each writer and each reader is an object of its own, with its own lake and caches, but 2 actors hold all writers and 2
all readers. A request has 8 tokens in place of 8,192, and a writer commits as often as those would make it. A row
"at full size" has the readers' calls for one rank's share of real size, since large files take more calls.
Upkeep joins all the tiny files. Its row "at full size" scales its limit for a join down as the requests are.
"""

import os
import pickle
import tempfile
import time
from collections import Counter
from unittest import mock

import numpy as np

import routelake
from benchmarks.common import minio, save
from benchmarks.s3_calls import by_kind, recorded
from routelake.lake.internal import manifest_of, store_of
from routelake.lake.read import locating
from routelake.lake.upkeep import compact_tokens
from routelake.lake.upkeep.passes import RunUpkeep, Settings
from tests.cluster import ray_cluster

SHAPE = routelake.ModelShape(num_layers=48, num_experts=128, top_k=8)  # Qwen3-30B-A3B
WRITERS, READERS, ACTORS = 256, 128, 2
REQUESTS, FULL_TOKENS = 8192, 8192  # of a step
STEP_SECONDS = REQUESTS * FULL_TOKENS / (1024 * 5000)  # at 5,000 tokens a second from each of 1,024 GPUs
COMMIT_REQUESTS = 11  # of full size reach the writer's 32 MiB
UPKEEP_SECONDS = 30
DOLLARS = {"get": 0.0004 / 1000, "put": 0.005 / 1000, "list": 0.005 / 1000, "delete": 0}  # S3 Standard, us-east-1


def experts_of(number, tokens):
    random = np.random.default_rng(number)
    size = (tokens - 1, SHAPE.num_layers)
    steps = random.integers(1, SHAPE.num_experts // SHAPE.top_k, (*size, SHAPE.top_k), np.uint8)
    return (random.integers(0, SHAPE.num_experts, (*size, 1), np.uint8) + steps.cumsum(2, np.uint8)) % SHAPE.num_experts


def append(writer, step, numbers, tokens):
    for count, number in enumerate(numbers, 1):
        experts = experts_of(number, tokens)
        writer.append(f"{step}-{number}", np.arange(tokens), experts, step=step, group=f"{step}-{number // 8}")
        if count % COMMIT_REQUESTS == 0 or count == len(numbers):
            writer.flush()


class Writers:
    def __init__(self, url, numbers):
        self.url = url
        self.writers = {number: routelake.Lake(url).run("run").writer(batch_age=3600) for number in numbers}

    def write(self, step, each):
        with recorded(self.url) as calls:
            for number, writer in self.writers.items():
                append(writer, step, range(number * each, (number + 1) * each), 8)
        return by_kind(calls)


class Readers:
    def fetch(self, url, shares):
        with recorded(url) as calls:
            for plans in shares:
                for routing in routelake.fetch(plans, lake=routelake.Lake(url)):
                    assert np.array_equal(routing.experts[:-1], experts_of(int(routing.request_id.split("-")[1]), 8))
        assert {(call.kind, call.area) for call in calls} == {("get", "tokens")}
        return by_kind(calls)


def row(who, calls, times=1.0):
    """`times` turns the calls that were counted into those of one step."""
    a_step = {kind: round(calls[kind] * times) for kind in DOLLARS}
    dollars = sum(DOLLARS[kind] * count for kind, count in a_step.items()) * 86400 / STEP_SECONDS
    return {"who": who, **a_step, "dollars_a_day": dollars}


def one_pass(who, url, upkeep):
    begun = time.process_time()
    with recorded(url) as calls:
        upkeep.tend()
    return row(who, by_kind(calls)) | {"cpu_s": time.process_time() - begun}


def one_step(ray, url):
    run = routelake.Lake(url).create_run("run", SHAPE)
    writers = [ray.remote(num_cpus=0)(Writers).remote(url, range(n, WRITERS, ACTORS)) for n in range(ACTORS)]
    readers = [ray.remote(num_cpus=0)(Readers).remote() for _ in range(ACTORS)]
    settings = Settings.checked(50, None, None, UPKEEP_SECONDS, 3600)
    upkeep, other_upkeep = (RunUpkeep(store_of(run), manifest_of(run), settings) for _ in range(2))
    ray.get([actor.write.remote(0, 1) for actor in writers])  # a writer's first commit also claims its id
    upkeep.tend()
    run.locate(["0-0"])
    alone = routelake.Lake(url).run("run")
    alone.locate(["0-0"])

    written = sum(ray.get([actor.write.remote(1, REQUESTS // WRITERS) for actor in writers]), Counter())
    ids = [f"1-{number}" for number in range(REQUESTS)]
    begun = time.process_time()
    with recorded(url) as calls:
        plans = run.locate(ids, timeout=60)
    locate_seconds, located = time.process_time() - begun, by_kind(calls)
    located["list"] *= round(STEP_SECONDS / locating.MAX_POLL)  # as if it waited, and so looked, all the time
    shares = [[plans[index] for index in part] for part in routelake.split_plans(plans, READERS)]
    fetched = sum(ray.get([actor.fetch.remote(url, shares[n::ACTORS]) for n, actor in enumerate(readers)]), Counter())
    with recorded(url) as without_plans:
        alone.get_many([plan.request_id for plan in shares[0]])
    with mock.patch.object(compact_tokens, "FILE_BYTES", compact_tokens.FILE_BYTES * 8 // FULL_TOKENS):
        scaled = one_pass("upkeep at full size", url, other_upkeep)
    store_of(run).delete([manifest_of(run).keys.checkpoint(2)])  # so that the next pass finds the same work
    tended = one_pass("upkeep", url, upkeep)
    assert tended["get"] > scaled["get"]
    for actor in writers:  # closing 256 writers would only add calls
        ray.kill(actor)
    return [
        row(f"{WRITERS} writers", written),
        row("the driver", located) | {"cpu_s": locate_seconds, "plan_bytes": len(pickle.dumps(plans)) / REQUESTS},
        row(f"{READERS} readers with plans", fetched),
        tended,
        scaled,
        row(f"{READERS} readers without plans, from one", by_kind(without_plans), READERS),
    ]


def at_full_size(url):
    run, count = routelake.Lake(url).create_run("run", SHAPE), REQUESTS // READERS
    with run.writer(batch_age=3600) as writer:
        append(writer, 0, range(count), FULL_TOKENS)
    plans = run.locate([f"0-{number}" for number in range(count)])
    with recorded(url) as neighbours:
        routelake.fetch(plans, lake=routelake.Lake(url))
    with recorded(url) as scattered:
        for plan in plans:
            routelake.fetch([plan], lake=routelake.Lake(url))
    return [
        row(f"{READERS} readers at full size, from one", by_kind(neighbours), READERS),
        row(f"{READERS} readers at full size, no two requests of one file", by_kind(scattered), READERS),
    ]


def fleet(bucket):
    with tempfile.TemporaryDirectory() as spool:
        os.environ["ROUTELAKE_SPOOL"] = spool
        os.environ.update(RAY_worker_niceness="0")  # or other work on the machine starves the actors
        with ray_cluster.serve() as cluster:
            import ray

            ray.init(cluster.address, _node_ip_address="127.0.0.1")
            try:
                rows = one_step(ray, f"{bucket}/fleet")
            finally:
                ray.shutdown()
        return rows + at_full_size(f"{bucket}/full")


if __name__ == "__main__":
    with minio() as url:
        save("lake_fleet", fleet(url))
