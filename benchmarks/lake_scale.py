"""Many writers, commits and requests, on MinIO.

    python -m benchmarks.lake_scale [writers|visible|ranks|tended|backlog|delete|open]...

`open` first builds its two runs in a folder, which takes minutes. Set LAKE_SCALE_FOLDER to keep them for the next time.
"""

import cProfile
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np

import routelake
from benchmarks.common import GRANITE, minio, save, spread, trace
from benchmarks.s3_calls import recorded, round_trips
from routelake.lake.internal import manifest_of, store_of
from routelake.lake.threads import parallel_map
from routelake.lake.upkeep.passes import RunUpkeep, Settings

SPAWN = multiprocessing.get_context("spawn")

_trace = cache(trace)


def _write_share(url, number, commits, barrier, results):
    run, rollouts = routelake.Lake(url).run("run"), trace()
    with run.writer() as writer:
        writer.append(f"{number}-warm-up", **rollouts[0])  # a process's first commit loads modules and connects
        writer.flush()
        barrier.wait()
        for index in range(commits):
            for sample, rollout in enumerate(rollouts):
                writer.append(f"{number}-{index}-{sample}", **rollout)
            writer.flush()
        results.put(writer.stats.retries)
        barrier.wait()


def writers(bucket):
    """The same 64 commits of the whole trace, from one process and from 16."""
    rates, tokens = {1: [], 16: []}, 64 * sum(len(rollout["token_ids"]) for rollout in trace())
    failed = dict.fromkeys(rates, 0)
    for attempt, count in enumerate([1, 16] * 3):
        url = f"{bucket}/writers-{attempt}"
        run = routelake.Lake(url).create_run("run", GRANITE)
        barrier, results = SPAWN.Barrier(count + 1), SPAWN.Queue()
        processes = [
            SPAWN.Process(target=_write_share, args=(url, n, 64 // count, barrier, results)) for n in range(count)
        ]
        for process in processes:
            process.start()
        barrier.wait()
        begun = time.perf_counter()
        failed[count] += sum(results.get() for _ in processes)
        rates[count].append(tokens / (time.perf_counter() - begun) / 1e6)
        barrier.wait()
        for process in processes:
            process.join()
        assert len(run.request_ids()) == 64 * 64 + count
    return [{"writers": n, "M_tokens_per_s": median(rates[n]), "failed_commits": failed[n]} for n in rates]


def _follow(url, count, ready, results):
    run = routelake.Lake(url).run("run")
    for number in range(count):
        ready.release()
        run.get(f"request-{number}", timeout=60)
        results.put(time.time())


def visible(bucket, count=200):
    """From `append` and `flush` in one process until a waiting `get` in another has returned the routing."""
    url, rollouts = f"{bucket}/visible", trace()
    run = routelake.Lake(url).create_run("run", GRANITE)
    ready, results = SPAWN.Semaphore(0), SPAWN.Queue()
    follower = SPAWN.Process(target=_follow, args=(url, count, ready, results))
    follower.start()
    delays, pauses = [], np.random.default_rng(0).exponential(0.15, count)
    with run.writer() as writer:
        for number in range(count):
            ready.acquire()
            time.sleep(pauses[number])
            begun = time.time()
            writer.append(f"request-{number}", **rollouts[number % len(rollouts)])
            writer.flush()
            delays.append(results.get() - begun)
    follower.join()
    return [{"requests": count, "p50_s": np.median(delays), "p99_s": np.percentile(delays, 99), "max_s": max(delays)}]


def _step(writer, step, count, tokens):
    """Requests in groups of 8, cut from the trace's rollouts."""
    rollouts = [rollout for rollout in _trace() if len(rollout["token_ids"]) >= tokens]
    ids = [f"{step}-{number:05}" for number in range(count)]
    for number, request_id in enumerate(ids):
        rollout = rollouts[number * 7 % len(rollouts)]
        at = number % (len(rollout["token_ids"]) - tokens + 1)
        rows = rollout["token_ids"][at : at + tokens], rollout["experts"][at : at + tokens - 1]
        writer.append(request_id, *rows, step=step, group=f"{step}-{number // 8:05}")
    writer.flush()
    return ids


def ranks(bucket, count=2048, size=16):
    """What each of 16 ranks fetches of a step of 256-token requests. Its share is a 16th of the token files."""
    from routelake.train import RoutingDataset

    run = routelake.Lake(url := f"{bucket}/ranks").create_run("run", GRANITE)
    with run.writer(batch_age=60) as writer:
        plans = run.locate(_step(writer, 0, count, 256))
    share = sum(file.size for file in store_of(run).list_objects("tokens/")) / size

    def fetched(pick):
        return lambda rank: routelake.fetch(pickle.loads(pickle.dumps(pick(rank))), lake=routelake.Lake(url))

    def dataset(**options):
        return lambda rank: list(RoutingDataset(run, plans=plans, rank=rank, world_size=size, collator=None, **options))

    parts, each = routelake.split_plans(plans, size), count // size
    ways = {
        "split_plans": fetched(lambda rank: [plans[index] for index in parts[rank]]),
        "a slice of the ids": fetched(lambda rank: plans[rank * each : (rank + 1) * each]),
        "every 16th id": fetched(lambda rank: plans[rank::size]),
        "dataset": dataset(),
        "dataset, shuffled": dataset(shuffle=True),
        "dataset of groups": dataset(keep_groups=True),
    }
    rows = []
    for way, read in ways.items():
        ratios, others = [], 0
        for rank in range(size):
            with recorded(url) as calls:
                read(rank)
            ratios.append(sum(call.size for call in calls) / share)
            others += sum((call.kind, call.area) != ("get", "tokens") for call in calls)
        rows.append({"way": way, **spread(ratios), "listings_and_catalog_reads": others})
    return rows


def tended(bucket):
    """Opening a run and reading its first request, after a pass of upkeep at each step, and two commits since."""
    run = routelake.Lake(url := f"{bucket}/tended").create_run("run", GRANITE)
    upkeep, rows = RunUpkeep(store_of(run), manifest_of(run), Settings.checked(None, None, None, 30, 0)), []
    with run.writer(batch_age=60) as writer:
        for commits in range(1, 201):
            _step(writer, commits, 16, 64)
            if commits % 4 == 2:
                upkeep.tend()
            if commits in (20, 200):
                with recorded(url, delay=0.25) as calls:  # so long that calls side by side overlap on any machine
                    routelake.Lake(url).run("run").get("1-00000")
                rows.append({"commits": commits, "calls": len(calls), "round_trips": round_trips(calls)})
    return rows


def backlog(bucket, batch_size=32):
    """A follower's work to get through a backlog, while a request arrives after each batch, so each look finds news."""
    from routelake.train import Follower

    rows = []
    for count in (64, 512, 5120):  # the first only loads modules
        run = routelake.Lake(url := f"{bucket}/backlog-{count}").create_run("run", GRANITE)
        work = Counter()
        with run.writer(batch_age=60) as writer:
            for step in range(count // 64):
                _step(writer, step, 64, 8)
            batches = iter(Follower(routelake.Lake(url).run("run"), batch_size, collator=None))
            for number in range(count // batch_size):
                with recorded(url) as calls, cProfile.Profile() as profile:
                    begun = time.process_time()
                    assert len(next(batches)) == batch_size
                    work["cpu_s"] += time.process_time() - begun
                work["function_calls"] += sum(entry.callcount for entry in profile.getstats())
                work.update(requests=len(calls), bytes=sum(call.size for call in calls))
                _step(writer, count + number, 1, 8)
        rows.append({"backlog": count, **work})
    return [*rows[1:], {"backlog": "ratio", **{name: rows[2][name] / rows[1][name] for name in work}}]


def _fill(run, count):
    """Requests of four tokens: what is measured here depends on how many there are, not on their length."""
    rollouts = trace()
    with run.writer(batch_age=60) as writer:
        for number in range(count):
            rollout, at = rollouts[number % 64], number // 64 % 100
            ids, experts = rollout["token_ids"][at : at + 4], rollout["experts"][at : at + 3]
            writer.append(f"epoch_15:{number * 2654435761 % 2**32:08x}", ids, experts, step=number // 5000)


def delete(bucket, count=100_000):
    _fill(routelake.Lake(f"{bucket}/delete").create_run("run", GRANITE), count)
    begun = time.perf_counter()
    deleted = routelake.Lake(f"{bucket}/delete").run("run").delete(prefix="epoch_15:")
    seconds = time.perf_counter() - begun
    assert (deleted, routelake.Lake(f"{bucket}/delete").run("run").request_ids()) == (count, [])
    return [{"requests": count, "seconds": seconds}]


def _open_and_get(url, count, results):
    seconds = []
    for number in range(0, count, count // 9):
        begun = time.perf_counter()
        routelake.Lake(url).run(str(count)).get(f"epoch_15:{number * 2654435761 % 2**32:08x}")
        seconds.append(time.perf_counter() - begun)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    results.put(
        {
            "requests": count,
            "seconds": median(seconds[1:]),
            "first_seconds": seconds[0],
            "peak_MB": int(peak.split()[1]) / 1024,
        }
    )


def build_for_open(folder):
    lake = routelake.Lake(folder)
    for count in (10_000, 1_000_000):
        run = lake.create_run(str(count), GRANITE)
        if not run.finished:
            _fill(run, count)
            run.finish()
            run.compact()
    lake.gc(grace=0)


def open_and_get(bucket):
    """In a new process: open the lake and the run, and fetch one request. The first time includes importing boto3."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(os.environ.get("LAKE_SCALE_FOLDER", temporary))
        build_for_open(folder)
        store = routelake.Lake(f"{bucket}/open")._store
        files = [path for path in folder.rglob("*") if path.is_file()]
        parallel_map(lambda path: store.put(path.relative_to(folder).as_posix(), path.read_bytes()), files)
    rows, results = [], SPAWN.Queue()
    for count in (10_000, 1_000_000):
        process = SPAWN.Process(target=_open_and_get, args=(store.url, count, results))
        process.start()
        rows.append(results.get())
        process.join()
    return rows


PARTS = {"writers": writers, "visible": visible, "ranks": ranks, "tended": tended}
PARTS |= {"backlog": backlog, "delete": delete, "open": open_and_get}

if __name__ == "__main__":
    with minio() as url:
        for part in sys.argv[1:] or PARTS:
            save(f"lake_scale_{part}", PARTS[part](url))
