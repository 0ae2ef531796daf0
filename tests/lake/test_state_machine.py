"""Random histories of several writers, upkeep and crashes, against the oracle.

Upkeep is cut short, or overtaken by another operation, after any one of its calls to the store.
"""

import os
import random
import threading
import uuid
from collections import Counter
from contextlib import suppress

import fsspec
import pytest

import routelake
from routelake.lake.upkeep import compact_catalog, compact_tokens
from routelake.lake.write.committer import Batch, Committer
from tests.lake import oracle
from tests.lake.common import rows, watched

SHAPE = routelake.ModelShape(num_layers=3, num_experts=6, top_k=2, moe_layers=[0, 2])


class Crash(BaseException):
    pass


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.url = f"memory://{uuid.uuid4().hex}"
        partitioning = self.random.choice(["bucket", "request"])
        self.run = routelake.Lake(self.url).create_run("run", SHAPE, partitioning=partitioning, buckets=2)
        self.old_reader = self.reopen()[1]
        self.writers = [self.run.writer() for _ in range(3)]
        self.stalled = []
        self.requests = {}
        self.expired_load = Counter()
        self.versions = iter(self.random.sample(range(1000), 1000))

    def reopen(self):
        lake = routelake.Lake(self.url)
        return lake, lake.run("run")

    def segment(self):
        pick = self.random
        stop = pick.randint(1, 12)
        start = pick.choice([0, pick.randrange(stop)])
        has_ids = pick.random() < 0.85
        drawn = rows(stop - start - (pick.random() < 0.8 or not has_ids), SHAPE, pick.getrandbits(32)).tolist()
        return f"request-{pick.randrange(5)}", oracle.Written(
            token_ids=tuple(range(50, 50 + stop)) if has_ids else None,
            stop=stop,
            start=start,
            rows=tuple(tuple(map(tuple, row)) if pick.random() < 0.85 else None for row in drawn),
            prompt_tokens=pick.randint(0, stop),
            cached_tokens=pick.randint(0, stop),
            logprobs=tuple(pick.choice([None, -pick.randrange(64) / 8]) for _ in range(stop)),
            step=pick.randrange(4),
            version=next(self.versions),
            final=pick.random() < 0.7,
        )

    def commit(self, segments):
        writer = self.random.choice(self.writers)
        for request_id, segment in segments:
            segment.append_to(writer, request_id, SHAPE)
            self.requests.setdefault(request_id, []).append(segment)
        writer.flush()

    def append(self):
        self.commit([self.segment() for _ in range(self.random.randint(1, 3))])

    def retry(self):
        if self.requests:
            request_id = self.random.choice(sorted(self.requests))
            self.commit([(request_id, self.random.choice(self.requests[request_id]))])

    def replace_writer(self):
        self.writers.pop(0).close()
        self.writers.append(self.run.writer())

    def stall(self):
        """A writer stores its data files, and stops before its commit: perhaps for ever."""
        request_id, segment = self.segment()
        batch, publisher = Batch(), Committer(self.run._store, self.run._manifest)
        with self.run.writer() as writer:
            writer._queue.add = lambda entry, *_, **__: batch.segments.append(entry) or True
            segment.append_to(writer, request_id, SHAPE)
        self.stalled.append((publisher, publisher.prepare(batch), request_id, segment))

    def resume(self):
        if self.stalled:
            publisher, prepared, request_id, segment = self.stalled.pop()
            if publisher.confirm(prepared):
                self.requests.setdefault(request_id, []).append(segment)

    def delete(self):
        request_id = f"request-{self.random.randrange(5)}"
        assert self.reopen()[1].delete([request_id]) == (self.requests.pop(request_id, None) is not None)

    def compact(self):
        self.reopen()[1].compact()

    def gc(self):
        self.reopen()[0].gc(grace=0)

    def compact_and_gc(self):
        self.compact()
        self.gc()

    def expire(self):
        steps = {request_id: oracle.last(segments).step for request_id, segments in self.requests.items()}
        kept = sorted(set(steps.values()))[-2:]
        expired = {request_id: self.requests.pop(request_id) for request_id, step in steps.items() if step not in kept}
        self.expired_load += oracle.load(expired, SHAPE)
        assert self.reopen()[1].compact(keep_steps=2).expired_requests == len(expired)

    def disturbed(self, work, disturbance):
        lake, run = self.reopen()
        left, lock = [self.random.randrange(30)], threading.Lock()

        def hook(*_):
            with lock:
                left[0] -= 1
                if left[0] == -1 or (left[0] < 0 and disturbance is crash):
                    disturbance()

        with watched(lake, hook), suppress(Crash):
            work(lake, run)

    def crash_in_upkeep(self):
        self.disturbed(self.random.choice(UPKEEP), crash)

    def overtaken_upkeep(self):
        def others():
            for _ in range(self.random.randint(1, 3)):
                self.random.choice(
                    [self.append, self.delete, self.resume, self.compact, self.gc, self.compact_and_gc]
                )()

        self.disturbed(self.random.choice(UPKEEP), others)

    def overtaken_read(self):
        self.disturbed(lambda lake, run: oracle.assert_reads_equal(run, self.requests), self.compact_and_gc)

    def check_old_reader(self):
        oracle.assert_reads_equal(self.old_reader, self.requests)

    def check_all(self):
        oracle.assert_views_equal(self.url, SHAPE, self.requests, self.expired_load)
        assert self.run.verify().problems == ()


def crash():
    raise Crash


UPKEEP = [lambda lake, run: run.compact(), lambda lake, run: lake.gc(grace=0)]
WEIGHTS = {
    History.append: 10,
    History.retry: 2,
    History.replace_writer: 1,
    History.stall: 2,
    History.resume: 2,
    History.delete: 3,
    History.compact: 2,
    History.gc: 2,
    History.expire: 0.5,
    History.crash_in_upkeep: 2,
    History.overtaken_upkeep: 4,
    History.overtaken_read: 1,
    History.check_old_reader: 1,
    History.check_all: 1,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROUTELAKE_HISTORIES", 8))))
def test_get_routing_and_expert_load_equal_the_oracle_through_any_history(seed, monkeypatch):
    if seed % 2:  # so that some files count as large
        monkeypatch.setattr(compact_tokens, "FILE_BYTES", 1000)
        monkeypatch.setattr(compact_catalog, "ROLLUP_COUNTS", 100)
    history = History(seed)
    for operation in history.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=40):
        operation(history)
        oracle.assert_reads_equal(history.run, history.requests)
    history.check_all()
    for writer in history.writers:
        writer.close()
    history.compact_and_gc()
    history.check_all()
    fsspec.filesystem("memory").rm(history.url, recursive=True)
