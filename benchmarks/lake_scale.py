"""Many writers, commits and requests, on MinIO.

    python -m benchmarks.lake_scale [writers|visible|polling|delete|open]...

`open` first builds its two runs in a folder, which takes minutes. Set LAKE_SCALE_FOLDER to keep them for the next time.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import routelake
from benchmarks.common import GRANITE, minio, save, trace
from routelake.lake.format import commit
from routelake.lake.internal import manifest_of, snapshot_of
from routelake.lake.threads import parallel_map

SPAWN = multiprocessing.get_context("spawn")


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


def polling(bucket):
    """Requests to the store for one look that finds nothing new. The commits hold one annotation each."""
    rows = []
    for commits, live in [(100, 4), (10_000, 4), (256, 256)]:
        lake = routelake.Lake(f"{bucket}/polling-{commits}")
        run, calls = lake.create_run("run", GRANITE), []
        run_keys = manifest_of(run).keys

        def put(place, store=lake._store, run_keys=run_keys):
            entry = {"kind": "annotation", "request_id": "a", "annotations": [("reward", 1.0)]}
            store.put(run_keys.commit(*place), commit.encode(*place, [entry]))

        ids = [run_keys.next_writer([]) for _ in range(live)]
        parallel_map(put, [(writer, sequence) for writer in ids for sequence in range(commits // live)])
        assert len(snapshot_of(run).state.commits) == commits
        lake._store._client.meta.events.register("after-call.s3", lambda calls=calls, **_: calls.append(1))
        begun = time.perf_counter()
        snapshot_of(run)
        rows.append(
            {"commits": commits, "live_writers": live, "requests": len(calls), "seconds": time.perf_counter() - begun}
        )
    return rows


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


PARTS = {"writers": writers, "visible": visible, "polling": polling, "delete": delete, "open": open_and_get}

if __name__ == "__main__":
    with minio() as url:
        for part in sys.argv[1:] or PARTS:
            save(f"lake_scale_{part}", PARTS[part](url))
