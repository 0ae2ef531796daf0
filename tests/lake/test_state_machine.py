"""Random histories of several writers, upkeep, crashes and faults of the store, against the oracle.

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
from routelake.lake.format import keys
from routelake.lake.upkeep import compact_rollups, compact_tokens
from routelake.lake.write.committer import Batch, Committer
from tests.lake import oracle
from tests.lake.common import failing, left_in_a_spool, rows, watched

SHAPE = routelake.ModelShape(num_layers=3, num_experts=6, top_k=2, moe_layers=[0, 2])


class Crash(BaseException):
    pass


class History:
    def __init__(self, seed, folder):
        self.folder = folder
        self.random = random.Random(seed)
        self.url = f"memory://{uuid.uuid4().hex}"
        partitioning = self.random.choice(["bucket", "request"])
        self.run = routelake.Lake(self.url).create_run("run", SHAPE, partitioning=partitioning, buckets=2)
        self.store, self.keys = self.run._store, self.run._manifest.keys
        self.old_reader = self.reopen()[1]
        self.writers = [self.run.writer() for _ in range(3)]
        self.stalled = []
        self.half_put = []  # what finishes each file that shows before its bytes
        self.cut_commits = set()
        self.spools = []
        self.requests = {}
        self.rewards = {}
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

    def annotate(self):
        writer, request_id = self.random.choice(self.writers), f"request-{self.random.randrange(5)}"
        self.rewards[request_id] = self.random.random()
        writer.annotate(request_id, reward=self.rewards[request_id])
        writer.flush()

    def die_with_a_spool(self):
        """The store fails at once, or only at the commit, when the data files are there."""
        segments, only_commits = [self.segment() for _ in range(2)], self.random.random() < 0.5

        def work(writer):
            for request_id, segment in segments:
                segment.append_to(writer, request_id, SHAPE)

        def fails(method, _):
            return method == "put_if_absent" or not only_commits

        self.spools.append((left_in_a_spool(self.url, self.folder, work, fails), segments))

    def send_a_spool(self):
        if self.spools:
            folder, segments = self.spools.pop(0)
            self.reopen()[1].writer(spool_folder=folder).close()
            for request_id, segment in segments:
                self.requests.setdefault(request_id, []).append(segment)

    def replace_writer(self):
        self.writers.pop(0).close()
        self.writers.append(self.run.writer())

    def stall(self):
        """A writer stores its data files, and stops before its commit: perhaps for ever."""
        request_id, segment = self.segment()
        batch, committer = Batch(), Committer(self.run._store, self.run._manifest)
        with self.run.writer() as writer:
            writer._queue.add = lambda entry, *_, **__: batch.segments.append(entry) or True
            segment.append_to(writer, request_id, SHAPE)
        self.stalled.append((committer, committer.prepare(batch), request_id, segment))

    def resume(self):
        if self.stalled:
            committer, prepared, request_id, segment = self.stalled.pop()
            if committer.confirm(prepared):
                self.requests.setdefault(request_id, []).append(segment)

    def show_part(self, key, data):
        return self.store.put_if_absent(key, data[: self.random.choice([0, self.random.randrange(len(data))])])

    def half_put_a_commit(self):
        self.stall()
        _, prepared, request_id, segment = self.stalled.pop()
        key = self.keys.commit(prepared.writer, prepared.sequence)

        def finish():
            self.store.put(key, prepared.data)
            self.cut_commits.remove(self.store.locate(key))
            self.requests.setdefault(request_id, []).append(segment)

        assert self.show_part(key, prepared.data)
        self.half_put.append(finish)
        self.cut_commits.add(self.store.locate(key))

    def half_put_a_head(self):
        lake, run = self.reopen()

        def error_for(method, key, *data):
            if method == "put_if_absent" and self.show_part(key, *data):
                # The bytes of a file that has been removed meanwhile go nowhere.
                self.half_put.append(lambda: key in self.listed("commits") and self.store.put(key, *data))
                return Crash()
            return None

        with failing(lake, error_for), suppress(Crash):
            run.compact()

    def finish_a_put(self):
        if self.half_put:
            self.half_put.pop(self.random.randrange(len(self.half_put)))()

    def listed(self, area):
        return self.store.list_keys(self.keys.area(area))

    def spoil_a_rollup(self):
        """Compaction mends it. The counts of expired steps cannot come back, which the oracle does not follow."""
        if not self.expired_load and not self.half_put and not self.stalled and not self.spools:
            for key in self.random.sample(found := self.listed("expert_load"), min(len(found), 2)):
                if self.random.random() < 0.5:
                    self.store.delete([key])
                else:
                    self.store.put(key, self.store.get(key)[:-20])
            self.compact()

    def lose_a_closed_writers_folder(self):
        """`verify` says so, and upkeep leaves all that is needed once the folder is back."""
        request_id, segment = self.segment()
        before = set(self.listed("commits"))
        with self.run.writer() as writer:
            segment.append_to(writer, request_id, SHAPE)
        lost = {key: self.store.get(key) for key in set(self.listed("commits")) - before}
        for writer_id, _ in filter(None, map(keys.parse_commit, lost)):
            fsspec.filesystem("memory").rm(self.store.locate(self.keys.area("commits") + writer_id), recursive=True)
        self.compact_and_gc()
        assert self.named_by_verify() > self.cut_commits
        for key, data in lost.items():
            self.store.put(key, data)
        self.requests.setdefault(request_id, []).append(segment)

    def gc_on_a_full_disk(self):
        lake, full = self.reopen()[0], routelake.StorageError("No space left on device")
        with failing(lake, lambda method, *_: method.startswith("put") and full), suppress(routelake.StorageError):
            lake.gc(grace=0)

    def delete(self):
        request_id = f"request-{self.random.randrange(5)}"
        self.rewards.pop(request_id, None)
        for _, segments in self.spools:
            segments[:] = [pair for pair in segments if pair[0] != request_id]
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
        old = [name for name, step in steps.items() if step not in kept and oracle.is_complete(self.requests[name])]
        times = self.reopen()[1]._snapshot().merged.segments.select(["request_id", "captured_at"]).to_pylist()
        ended = max((row["captured_at"] for row in times if steps[row["request_id"]] == kept[-1]), default=None)
        begun_before = {row["request_id"] for row in times if row["captured_at"] <= ended}
        report, left = self.reopen()[1].compact(keep_steps=2), self.reopen()[1].request_ids()
        # One that began after the highest step had ended may be a restarted job's.
        expired = {name: self.requests.pop(name) for name in old if name in begun_before or name not in left}
        self.rewards = {request_id: reward for request_id, reward in self.rewards.items() if request_id not in expired}
        self.expired_load += oracle.load(expired, SHAPE)
        assert report.expired_requests == len(expired)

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
                    [
                        self.append,
                        self.delete,
                        self.resume,
                        self.finish_a_put,
                        self.compact,
                        self.gc,
                        self.compact_and_gc,
                    ]
                )()

        self.disturbed(self.random.choice(UPKEEP), others)

    def overtaken_read(self):
        self.disturbed(lambda lake, run: oracle.assert_reads_equal(run, self.requests), self.compact_and_gc)

    def check(self, run):
        oracle.assert_reads_equal(run, self.requests)
        rewards = {routing.request_id: routing.annotations.get("reward") for routing in run.get_many(self.requests)}
        assert rewards == {request_id: self.rewards.get(request_id) for request_id in self.requests}

    def check_old_reader(self):
        self.check(self.old_reader)

    def check_all(self):
        oracle.assert_views_equal(self.url, SHAPE, self.requests, self.expired_load)
        assert self.named_by_verify() == self.cut_commits

    def named_by_verify(self):
        return {problem.message.split()[0] for problem in self.run.verify().problems}


def crash():
    raise Crash


UPKEEP = [lambda lake, run: run.compact(), lambda lake, run: lake.gc(grace=0)]
WEIGHTS = {
    History.append: 10,
    History.retry: 2,
    History.annotate: 4,
    History.die_with_a_spool: 1.5,
    History.send_a_spool: 1.5,
    History.half_put_a_commit: 1,
    History.half_put_a_head: 1.5,
    History.finish_a_put: 2,
    History.spoil_a_rollup: 1.5,
    History.lose_a_closed_writers_folder: 0.5,
    History.gc_on_a_full_disk: 1,
    History.replace_writer: 1,
    History.stall: 2,
    History.resume: 2,
    History.delete: 3,
    History.compact: 2,
    History.gc: 2,
    History.expire: 1,
    History.crash_in_upkeep: 2,
    History.overtaken_upkeep: 4,
    History.overtaken_read: 1,
    History.check_old_reader: 1,
    History.check_all: 1,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROUTELAKE_HISTORIES", 8))))
def test_get_routing_and_expert_load_equal_the_oracle_through_any_history(seed, monkeypatch, tmp_path):
    if seed % 2:  # so that some files count as large
        monkeypatch.setattr(compact_tokens, "FILE_BYTES", 1000)
        monkeypatch.setattr(compact_rollups, "ROLLUP_COUNTS", 100)
    history = History(seed, tmp_path)
    for operation in history.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=40):
        operation(history)
        history.check(history.run)
    history.check_all()
    for writer in history.writers:
        writer.close()
    history.compact_and_gc()
    history.check_all()
    fsspec.filesystem("memory").rm(history.url, recursive=True)
