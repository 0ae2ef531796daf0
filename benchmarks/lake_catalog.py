"""What it costs to rewind a run, to look for its new commits, and to open it. On MinIO.

python -m benchmarks.lake_catalog [rewind|look|opening]...
"""

import sys
import time
from collections import Counter
from contextlib import contextmanager
from statistics import median

import numpy as np
import pyarrow as pa

import routelake
from benchmarks.common import GRANITE, minio, save, trace
from routelake.lake.format import commit, parquet
from routelake.lake.format.commit import Kind, of_kind, with_column
from routelake.lake.internal import manifest_of, snapshot_of, store_of
from routelake.lake.threads import parallel_map

METHODS = ["get", "put", "put_if_absent", "list_keys", "list_names", "list_objects", "delete"]


@contextmanager
def counted(store, delay=0.0):
    """Yields a list that gets (method, key, round) for each call. Its round is one after all that had returned."""
    calls = []

    def wrap(method, original):
        def call(key, *arguments):
            number = 1 + max((each for *_, each in calls), default=0)
            time.sleep(delay)
            try:
                return original(key, *arguments)
            finally:
                calls.append((method, key, number))

        return call

    for method in METHODS:
        setattr(store, method, wrap(method, getattr(store, method)))
    try:
        yield calls
    finally:
        for method in METHODS:
            delattr(store, method)


def _large_run(url, steps, each):
    """Each step has 8 rollouts of the trace, and as many more requests as it takes, whose entries name those rows."""
    run = routelake.Lake(url).create_run("run", GRANITE, buckets=1)
    store, run_keys, rollouts = store_of(run), manifest_of(run).keys, trace()[:8]
    with run.writer() as writer:
        for step in range(steps):
            for number, rollout in enumerate(rollouts):
                writer.append(f"{step}-{number}", **rollout, step=step)
            writer.flush()
    written = [item for item in snapshot_of(run).state.commits if Kind.SEGMENT in item.kinds]
    copier, size = run_keys.next_writer([written[0].writer]), each - len(rollouts)
    for step, item in enumerate(written):
        entries = of_kind(item.entries, Kind.SEGMENT).take(np.arange(size) % len(rollouts))
        ids = [f"{step}-{number}" for number in range(len(rollouts), each)]
        changes = {"request_id": ids, "writer": [copier] * size, "sequence": [step] * size, "index": range(size)}
        for name, values in changes.items():
            entries = with_column(entries, name, pa.array(values))
        store.put(run_keys.commit(copier, step), parquet.encode(commit.SCHEMA, [entries]))


def rewind(bucket, steps=100, each=10_000):
    """From a new `Lake` each time, as a restarted job would. Every rewind goes back 10 steps further."""
    _large_run(url := f"{bucket}/rewind", steps, each)
    seconds = []
    for step in range(steps - 10, steps - 60, -10):
        lake = routelake.Lake(url)
        with counted(lake._store) as calls:
            begun = time.perf_counter()
            lake.run("run").rewind(step)
            seconds.append(time.perf_counter() - begun)
        assert not [key for _, key, _ in calls if "tokens/" in str(key)]
    live, _, superseded = snapshot_of(lake.run("run")).state.everything
    assert (len(of_kind(live, Kind.SEGMENT)), len(superseded)) == (step * each, (steps - step) * each)
    row = {"requests": steps * each, "median_s": median(seconds), "max_s": max(seconds), "calls": len(calls)}
    return [row | {"calls_to_token_files": sum("tokens/" in str(key) for _, key, _ in calls)}]


def look(bucket, count=256):
    """The calls of a reader that is up to date, and of one that finds a commit. Also those of that commit's writer."""
    run = routelake.Lake(url := f"{bucket}/look").create_run("run", GRANITE, buckets=1)
    reader, rollout = routelake.Lake(url).run("run"), trace()[0]
    writers = [run.writer() for _ in range(count)]

    def commit_one(number):
        writers[number].append(f"{number}-{time.time_ns()}", **rollout)
        writers[number].flush()

    parallel_map(commit_one, range(count))
    snapshot_of(reader)
    with counted(store_of(reader)) as idle:
        snapshot_of(reader)
    with counted(store_of(run)) as writing:
        commit_one(7)
    with counted(store_of(reader)) as finding:
        assert len(snapshot_of(reader).state.commits) == count + 1
    parallel_map(routelake.Writer.close, writers)
    kinds = Counter(method.partition("_")[0] for method, *_ in writing)
    row = {"open_writers": count, "calls_with_nothing_new": len(idle), "calls_with_a_new_commit": len(finding)}
    return [row | {f"{kind}s_of_a_commit": kinds[kind] for kind in ("put", "get", "delete")}]


def opening(bucket, sizes=(20, 200)):
    """A new process's `lake.run(name).get(id)`. The run has had a rewind, an upkeep pass after every 10 commits, and
    has an open writer. Each call is held for 50 ms, so that those which are made side by side share a round."""
    lake, rows, rollout = routelake.Lake(url := f"{bucket}/opening"), [], trace()[0]
    run = lake.create_run("run", GRANITE, buckets=1)
    run.rewind(0)
    with run.writer() as writer:
        for number in range(1, max(sizes) + 1):
            writer.append(f"request-{number}", **rollout, step=number // 10)
            writer.flush()
            if number % 10 == 0:
                run.upkeep().close()
            if number in sizes:
                for request in (1, number):
                    fresh = routelake.Lake(url)
                    fresh.runs()  # its first call loads boto3
                    with counted(fresh._store, delay=0.05) as calls:
                        fresh.run("run").get(f"request-{request}")
                    rounds = max(each for *_, each in calls)
                    rows.append({"commits": number, "request": request, "calls": len(calls), "round_trips": rounds})
                    rows[-1]["of_them_for_tokens"] = len({each for _, key, each in calls if "tokens/" in key})
    return rows


if __name__ == "__main__":
    with minio() as bucket:
        for name in sys.argv[1:] or ["rewind", "look", "opening"]:
            save(f"lake_catalog_{name}", globals()[name](bucket))
