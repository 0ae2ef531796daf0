"""The dataset's peak memory and speed over one epoch on MinIO, for a run and for one of ten times its size.

Each epoch runs in a new process. The baseline is one `get_many` of the smaller run, collated in batches.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import routelake
from benchmarks import common

STEP_REQUESTS, BATCH_SIZE = 2048, 16


def write(run, steps):
    trace = common.trace()
    with run.writer() as writer:
        for step in range(steps):
            for number in range(STEP_REQUESTS):
                group = f"s{step}-p{number // 8:03}"
                writer.append(f"{group}-{number % 8}", **trace[number % len(trace)] | {"group": group}, step=step)
            writer.flush()


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def epoch(url, name, order):
    from routelake.train import RoutingDataset, collate

    run = routelake.Lake(url).run(name)
    idle, started = megabytes("VmRSS"), time.process_time()
    if order == "get_many":
        everything = run.get_many(run.request_ids())
        batches = (collate(everything[first : first + BATCH_SIZE]) for first in range(0, len(everything), BATCH_SIZE))
    else:
        batches = RoutingDataset(run, BATCH_SIZE, shuffle=order == "shuffled")
    tokens = sum(sum(batch.lengths) for batch in batches)
    seconds, peak = time.process_time() - started, megabytes("VmHWM")
    return {"tokens": tokens, "tokens_per_cpu_s": tokens / seconds, "peak_mb": peak, "above_idle_mb": peak - idle}


def main():
    rows = []
    with common.minio() as url:
        for name, steps in (("1x", 1), ("10x", 10)):
            write(routelake.Lake(url).create_run(name, common.GRANITE), steps)
        for order, names in (("get_many", ["1x"]), ("in order", ["1x", "10x"]), ("shuffled", ["1x", "10x"])):
            for name in names:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    rows.append({"order": order, "run": name, **process.submit(epoch, url, name, order).result()})
    common.save("loader", rows)


if __name__ == "__main__":
    main()
