"""What upkeep costs as a run grows, on real routing in a folder.

    python -m benchmarks.upkeep [all_steps|keep_steps|keep_bytes|memory]...

Calls and bytes do not depend on the machine. `memory` takes about seven minutes; UPKEEP_REQUESTS makes
it smaller.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import routelake
from benchmarks.common import GRANITE, save, trace
from routelake.lake.format import commit, parquet
from routelake.lake.format.rollup import Rollup
from routelake.lake.internal import Settings, lake_upkeep, manifest_of, snapshot_of, store_of

STEPS, REQUESTS_A_STEP, AROUND = 1000, 16, 50
CALLS = ["get", "put", "put_if_absent", "list_keys", "list_names", "list_objects", "delete"]


def scattered(number):
    """Ids in no order, so that every step's lie all over the catalog."""
    return f"{number * 2654435761 % 2**32:08x}"


def counted(lake):
    """The calls to a lake's store from now on, and the bytes put. As on S3, a call lists or deletes 1,000 keys."""
    counts = Counter()

    def wrap(name, call):
        def counting(key, *arguments):
            counts["calls"] += 1
            counts["bytes"] += len(arguments[0]) if name.startswith("put") else 0
            result = call(key, *arguments)
            counts["calls"] += len(result if name.startswith("list") else key if name == "delete" else "") // 1000
            return result

        return counting

    for name in CALLS:
        setattr(lake._store, name, wrap(name, getattr(lake._store, name)))
    return counts


class Job:
    """Each step appends rollouts, logs a metric, and rewards the step before. Each pass is new, as with `--once`."""

    def __init__(self, folder, keep_steps=None, keep_bytes=None, grace=0):
        self.folder, self.step, self._rollouts = folder, 0, trace()
        self._settings = Settings.checked(keep_steps, None, keep_bytes, 1, grace)
        self._tended, written = routelake.Lake(folder), routelake.Lake(folder)
        self.upkeep, self.appended = counted(self._tended), counted(written)
        self._writer = written.create_run("run", GRANITE).writer()

    def advance(self):
        """One step and one pass. Returns the pass's seconds of CPU, and its calls."""
        for number in range(self.step * REQUESTS_A_STEP, (self.step + 1) * REQUESTS_A_STEP):
            self._writer.append(scattered(number), **self._rollouts[number % len(self._rollouts)], step=self.step)
            if self.step:
                self._writer.annotate(scattered(number - REQUESTS_A_STEP), reward=1)
        self._writer.log(self.step, kl=1e-3)
        self._writer.flush()
        self.step += 1
        begun, calls = time.process_time(), self.upkeep["calls"]
        [outcome] = lake_upkeep(self._tended, "run", self._settings).tend().values()
        assert not isinstance(outcome, Exception), outcome
        return time.process_time() - begun, self.upkeep["calls"] - calls

    def calls_to_open_and_get(self):
        lake = routelake.Lake(self.folder)
        counts = counted(lake)
        lake.run("run").get(scattered(self.step * REQUESTS_A_STEP - 1))
        return counts["calls"]

    def close(self):
        self._writer.close()
        assert routelake.Lake(self.folder).run("run").verify().ok


def passes(keep_steps):
    """A young run's passes up to step 100 take turns with an old one's up to step 1,000."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        jobs = {STEPS // 10: Job(one, keep_steps), STEPS: Job(other, keep_steps)}
        for last, job in jobs.items():
            while job.step < last - AROUND:
                job.advance()
        samples = [[(*job.advance(), job.calls_to_open_and_get()) for job in jobs.values()] for _ in range(AROUND)]
        rows = []
        for job, (seconds, calls, to_open) in zip(jobs.values(), np.transpose(samples, (1, 2, 0)), strict=True):
            job.close()
            rows.append(
                {
                    "steps": job.step,
                    "keep_steps": keep_steps,
                    "written_over_appended": job.upkeep["bytes"] / job.appended["bytes"],
                    "pass_cpu_ms": 1000 * median(seconds),
                    "pass_cpu_mean_ms": 1000 * mean(seconds),
                    "pass_calls": median(calls),
                    "pass_calls_mean": mean(calls),
                    "open_calls": median(to_open),
                    "open_calls_max": max(to_open),
                }
            )
    return rows


def keep_bytes(limit=20_000_000, grace=2.0):
    """The folder's size after each pass, against the limit and the writes since one grace period before that pass."""
    with tempfile.TemporaryDirectory() as folder:
        job, history, sizes, bounds = Job(folder, keep_bytes=limit, grace=grace), [], [], []
        while job.step < STEPS:
            history.append((begun := time.time(), job.appended["bytes"] + job.upkeep["bytes"]))
            job.advance()
            before = max((nbytes for moment, nbytes in history if moment <= begun - grace), default=0)
            bounds.append(limit + job.appended["bytes"] + job.upkeep["bytes"] - before)
            sizes.append(sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()))
        job.close()
        steps_kept = len(snapshot_of(routelake.Lake(folder).run("run")).requests["step"].unique())
    return [
        {
            "limit_MB": limit / 1e6,
            "appended_MB": job.appended["bytes"] / 1e6,
            "peak_MB": max(sizes) / 1e6,
            "peak_over_bound": float(np.max(np.array(sizes) / bounds)),
            "steps_kept": steps_kept,
            "written_over_appended": job.upkeep["bytes"] / job.appended["bytes"],
        }
    ]


def synthesise(folder, count, sizes=(20_000,) * 9 + (2_500,) * 8):
    """A run that was never tended. Real commits of 3-token requests are repeated, with new ids and steps.

    The token files are links to the first ones, and keep the old ids in a column that neither upkeep nor `get` reads.
    Those of the small commits get joined.
    """
    rollouts, lake = trace(), routelake.Lake(folder)
    source, run = (lake.create_run(name, GRANITE, buckets=1) for name in ("source", "run"))
    with source.writer(batch_age=600, batch_bytes=1 << 28, max_bytes=1 << 30) as writer:
        for size in set(sizes):
            for number in range(size):
                rollout, at = rollouts[number % 64], number // 64 % 100
                writer.append(f"{size}-{number}", rollout["token_ids"][at : at + 3], rollout["experts"][at : at + 2])
            writer.flush()
    templates = {len(item.entries): item.entries for item in snapshot_of(source).state.commits}
    store, manifest = store_of(run), manifest_of(run)
    writer, done, sequence = manifest.keys.next_writer([]), 0, 0
    while done < count:
        entries = templates[sizes[sequence % len(sizes)]]
        stem, size = manifest.keys.writers_stem(writer, sequence), len(entries)
        file, rollup = manifest.keys.token_file("request_bucket=0", stem), manifest.keys.rollup_file(stem)
        Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
        os.link(Path(folder, entries["file"][0].as_py()), Path(folder, file))
        cells = Rollup(manifest).load(store.get(entries["rollup_file"][0].as_py()), "").cells
        store.put(rollup, Rollup(manifest).merge({replace(c, step=sequence): n for c, n in cells.items()}).encode())
        same = {"writer": writer, "sequence": sequence, "step": sequence, "file": file, "rollup_file": rollup}
        for name, value in same.items():
            entries = commit.with_column(entries, name, pa.repeat(value, size))
        numbers = pc.cast(pa.array(np.arange(done, done + size) * 2654435761 % 2**32), pa.string())
        entries = commit.with_column(entries, "request_id", pc.binary_join_element_wise("rollout", numbers, "-"))
        store.put(manifest.keys.commit(writer, sequence), parquet.encode(commit.SCHEMA, [entries]))
        done, sequence = done + size, sequence + 1
    return done, sequence


def _one_pass(folder, keep_steps, results):
    begun = time.process_time()
    [outcome] = (
        lake_upkeep(routelake.Lake(folder), "run", Settings.checked(keep_steps, None, None, 1, 0)).tend().values()
    )
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    results.put((outcome, time.process_time() - begun, int(peak.split()[1]) / 1024))


def memory():
    """Each pass in a process of its own."""
    spawn, rows = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as folder:
        count, steps = synthesise(folder, int(os.environ.get("UPKEEP_REQUESTS", 10_000_000)))
        run, rollout = routelake.Lake(folder).run("run"), trace()[0]
        for what, keep_steps in [("all commits", None), ("one more step", None), ("drop a tenth", steps * 9 // 10)]:
            results = spawn.Queue()
            process = spawn.Process(target=_one_pass, args=(folder, keep_steps, results))
            process.start()
            outcome, seconds, peak = results.get()
            process.join()
            assert not isinstance(outcome, Exception), outcome
            dropped = outcome.compacted.expired_requests
            rows.append({"requests": count, "pass": what, "dropped": dropped, "cpu_s": seconds, "peak_MB": peak})
            with run.writer() as writer:
                for number in range(256):
                    writer.append(f"rollout-{number * 16777259}-{what}", **rollout, step=steps)
        assert run.get(f"rollout-{(count - 1) * 2654435761 % 2**32}").valid.sum() == 2
    return rows


PARTS = {
    "all_steps": lambda: passes(None),
    "keep_steps": lambda: passes(50),
    "keep_bytes": keep_bytes,
    "memory": memory,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        save(f"upkeep_{part}", PARTS[part]())
