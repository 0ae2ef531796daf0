"""One writer under load: python -m benchmarks.lake_writer [memory|burst]...

The rows are those of a model of 48 layers and 128 experts, drawn evenly, which is the worst case for compression.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np

import routelake
from benchmarks.common import delayed, minio, save
from routelake.lake.format import packing
from routelake.lake.write.writer_process import WriterProcess
from tests import s3_server

SHAPE = routelake.ModelShape(num_layers=48, num_experts=128, top_k=8)
MIB = 2**20


def random_experts(rows):
    """One expert from each eighth of them, in a drawn order."""
    random = np.random.default_rng(0)
    offsets = random.integers(16, size=(rows, 48, 8), dtype=np.uint8)
    return random.permuted(offsets + np.arange(0, 128, 16, dtype=np.uint8), axis=2)


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def growth(url, max_mib, length, outage):
    """In a new process: append twice `max_bytes`, or 96 MiB, as fast as the writer takes it."""
    experts, token_ids = random_experts(16384 + length), np.arange(length)
    with tempfile.TemporaryDirectory() as spool:
        run = routelake.Lake(url).create_run(f"{max_mib}-{length}-{outage}", SHAPE)
        cold = resident("VmRSS")
        with run.writer(spool_folder=spool) as writer:  # which loads the libraries
            writer.append("first", token_ids[:2], experts[:1])
        writer = run.writer(max_bytes=max_mib * MIB, spool_folder=spool)
        if outage:
            run._store.put = refuse
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        before = resident("VmRSS")
        for number in range(max(2 * max_mib, 96) * MIB // (400 * length)):
            at = number * length % 16384
            writer.append(f"request-{number}", token_ids, experts[at : at + length - 1], step=0)
        with suppress(AttributeError):
            del run._store.put
        writer.close()
        grown = resident("VmHWM") - before
    return {"libraries_mib": before - cold, "growth_mib": grown, "ratio": grown / max_mib}


def refuse(key, data):
    raise routelake.StorageError("the store is down")


def memory():
    cases = [(16, 4096, False), (16, 4096, True), (32, 256, False), (64, 4096, False), (64, 4096, True)]
    cases += [(256, 4096, False)]
    rows = []
    with minio() as bucket, delayed():
        for case in cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(growth, bucket, *case).result()
            rows.append(dict(zip(("max_mib", "request_tokens", "outage"), case, strict=True)) | figures)
    return rows


def cpu_seconds(writer):
    pids = ["self", writer.pid] if isinstance(writer, WriterProcess) else ["self"]
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(one[11]) + int(one[12]) for one in fields) / os.sysconf("SC_CLK_TCK")


def finished_requests(length, cached):
    """The rows of 16 requests whose first `cached` are alike, packed and counted as the recorder hands them over."""
    words, requests = packing.pack(random_experts(16 * length), SHAPE), []
    for first in range(0, 16 * length, length):
        own = np.concatenate([words[:, :cached], words[:, first + cached : first + length - 1]], axis=1)
        counts = {span: packing.count(own[:, slice(*span)], SHAPE) for span in [(0, cached), (cached, length - 1)]}
        requests.append(packing.PackedRows(own, np.ones(length - 1, bool), counts))
    return requests


def one_burst(new_writer, cached, count=512, length=4400, rounds=3):
    packed, times = finished_requests(length, cached), []
    with tempfile.TemporaryDirectory() as folder:
        run = routelake.Lake(folder).create_run("run", SHAPE, share_prefixes=cached > 0)
        with new_writer(run) as writer:
            for step in range(rounds):
                began, cpu = time.perf_counter(), cpu_seconds(writer)
                for number in range(count):
                    token_ids = np.arange(length) + (step * count + number) // 16  # each group's own
                    writer.append(f"{step}-{number}", token_ids, packed[number % 16], step=step, cached_tokens=cached)
                writer.flush()
                times.append((time.perf_counter() - began, cpu_seconds(writer) - cpu))
    seconds, busy = [each[0] for each in times], median(each[1] for each in times)
    figures = {"seconds": median(seconds), "lowest": min(seconds), "highest": max(seconds)}
    rates = {"m_tokens_per_second": count * length / median(seconds) / 1e6, "cores_busy": busy / median(seconds)}
    return {**figures, **rates, "cpu_us_per_token": busy / count / length * 1e6}


def burst():
    """Requests that all end at once, into a folder: unrelated ones, and groups of 16 that share a cached prompt."""
    writers = {"run.writer()": routelake.Run.writer, "WriterProcess(run)": WriterProcess}
    return [
        {"writer": name, "cached_tokens": cached, **one_burst(new_writer, cached)}
        for cached in (0, 4096)
        for name, new_writer in writers.items()
    ]


if __name__ == "__main__":
    s3_server.isolate(os.environ)
    for part in sys.argv[1:] or ("memory", "burst"):
        save(f"lake_writer_{part}", {"memory": memory, "burst": burst}[part]())
