"""The dataset's peak memory and speed over one epoch on MinIO, for a run and for one of ten times its size.

Each epoch runs in a new process. The baseline is one `get_many` of the smaller run, collated in batches.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import routelake
from benchmarks import common

STEP_REQUESTS, BATCH_SIZE = 2048, 16


def write(run, steps):
    """Each request is three rollouts of the real trace in a row."""
    trace = common.trace()
    with run.writer() as writer:
        for step in range(steps):
            for number in range(STEP_REQUESTS):
                parts = [trace[(number + shift) % len(trace)] for shift in (0, 21, 42)]
                experts = np.concatenate([part["experts"] for part in parts])
                token_ids = np.concatenate([part["token_ids"] for part in parts])[: len(experts) + 1]
                group = f"s{step}-p{number // 8:03}"
                writer.append(f"{group}-{number % 8}", token_ids, experts, prompt_tokens=75, step=step, group=group)
            writer.flush()


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def epoch(url, name, order):
    from routelake.train import RoutingDataset, collate

    run = routelake.Lake(url).run(name)
    idle, started = megabytes("VmRSS"), time.perf_counter()
    if order == "get_many":
        everything = run.get_many(run.request_ids())
        batches = (collate(everything[first : first + BATCH_SIZE]) for first in range(0, len(everything), BATCH_SIZE))
    else:
        batches = RoutingDataset(run, BATCH_SIZE, shuffle=order == "shuffled")
    tokens = sum(sum(batch.lengths) for batch in batches)
    seconds, peak = time.perf_counter() - started, megabytes("VmHWM")
    return {"tokens": tokens, "mtokens_per_s": tokens / seconds / 1e6, "peak_mb": peak, "above_idle_mb": peak - idle}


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
