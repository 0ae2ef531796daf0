"""Capture into a local lake on 4 cores with no model in the way, and its memory: python -m benchmarks.capture_sustained

Every step computes four requests of 2,048 tokens, which then finish. The clock stops when all is committed.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.capture_common import (
    DEVICE,
    ON_GPU,
    PAGE_SIZE,
    QWEN3,
    OurCapture,
    Sequence,
    graphed,
    local_run,
    percentiles,
    random_ids,
    save,
)
from routelake import Run
from routelake.capture import WriterProcess
from routelake.capture.recorder import SPARE_STAGING_BYTES
from routelake.lake.internal import store_of

LENGTH, PER_STEP = (2048, 4) if ON_GPU else (32, 2)
KV_BYTES_PER_TOKEN = 48 * 2 * 4 * 128 * 2  # Qwen3-30B-A3B in bf16
NUM_BLOCKS = 16 * 2**30 // KV_BYTES_PER_TOKEN // PAGE_SIZE  # what is left of 80 GB beside the weights
MIB = 2**20


def usage(writer):
    """CPU seconds and resident MiB, with those of the writer's process."""
    pids = ["self", writer.pid] if isinstance(writer, WriterProcess) else ["self"]
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    ticks, pages = sum(int(one[11]) + int(one[12]) for one in fields), sum(int(one[21]) for one in fields)
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / MIB


def plain_write_rate():
    """MiB a second, when four threads write and sync files of a token file's size and do nothing else."""
    data, num_files = os.urandom(8 * MIB), 96 if ON_GPU else 2
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:

        def write(number):
            with open(f"{folder}/{number}", "wb", buffering=0) as file:
                file.write(data)
                os.fsync(file.fileno())

        began = time.perf_counter()
        list(pool.map(write, range(num_files)))
        return 8 * num_files / (time.perf_counter() - began)


def device_and_pinned():
    if not ON_GPU:
        return np.zeros(2)
    return np.array([torch.cuda.memory_allocated(), torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)])


def measure(num_tokens, name, new_writer):
    size = LENGTH * PER_STEP
    ids, slots = random_ids(size), torch.arange(size, device=DEVICE)
    positions, token_ids = slots % LENGTH, torch.randint(150_000, (size,), device=DEVICE)
    tokens = [[*row, 0] for row in token_ids.view(PER_STEP, -1).tolist()]
    tables = np.arange(size // PAGE_SIZE).reshape(PER_STEP, -1).tolist()
    blocks = list(range(size // PAGE_SIZE))
    with local_run(QWEN3) as run, new_writer(run) as writer:
        before = device_and_pinned()
        capture = OurCapture(writer, NUM_BLOCKS, when_full="wait")

        def forward():
            with capture.step(slots, token_ids, positions):
                for number, layer in enumerate(ids):
                    capture.route(number, layer)

        replay, resident, clock = graphed(forward), [], []
        began, cpu_began = time.perf_counter(), usage(writer)[0]
        for step in range(num_tokens // size):
            capture.allocate(blocks)
            replay()
            sequences = [Sequence(f"r{step}-{n}", tokens[n], tables[n], 0, 0) for n in range(PER_STEP)]
            capture.finish(sequences)
            resident.append(usage(writer)[1])
            clock.append(time.perf_counter())
        capture.settle()
        seconds, cpu_seconds = time.perf_counter() - began, usage(writer)[0] - cpu_began
        device_bytes, pinned_bytes = device_and_pinned() - before
        num_rows = capture.close().rows_captured
        stored = sum(path.stat().st_size for path in Path(store_of(run).url.removeprefix("file://")).rglob("*.parquet"))
        expected = torch.stack(ids, 1)[-LENGTH:].cpu().numpy()
        np.testing.assert_array_equal(run.get(sequences[-1].name).experts[:-1], expected)

    rates = [size * (len(part) - 1) / (part[-1] - part[0]) for part in np.array_split(clock, 10)]
    kv_bytes = NUM_BLOCKS * PAGE_SIZE * KV_BYTES_PER_TOKEN
    return {
        "writer": name,
        "tokens": num_rows,
        "seconds": seconds,
        "tokens_per_second": num_rows / seconds,
        **percentiles("tenths_per_second", rates),
        "stored_mib_per_second": stored / MIB / seconds,
        "plain_write_mib_per_second": plain_write_rate(),
        "cores_busy": cpu_seconds / seconds,
        **{f"peak_resident_mib_q{n + 1}": float(part.max()) for n, part in enumerate(np.array_split(resident, 4))},
        "kv_cache_mib": kv_bytes / MIB,
        "device_mib": float(device_bytes / MIB),
        "pinned_mib": float(pinned_bytes / MIB),  # PyTorch keeps it, so only the first row shows it
        "device_less_fixed_share_of_kv": float((device_bytes - SPARE_STAGING_BYTES) / kv_bytes),
    }


def four_cores():
    """One hardware thread on each of four cores. Neighbouring numbers often share a core."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    by_core = {Path(siblings.format(cpu)).read_text(): cpu for cpu in sorted(os.sched_getaffinity(0))}
    return list(by_core.values())[:4]


def main(num_tokens):
    cores = four_cores()
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
    writers = {"run.writer()": Run.writer, "WriterProcess(run)": WriterProcess}
    save("capture_sustained", [measure(num_tokens, *writer) for writer in writers.items()])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8_000_000 if ON_GPU else 2000)
