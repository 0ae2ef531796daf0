"""Random histories of a job that restarts and branches, with upkeep, crashes and a faulty store, against the oracle.

Upkeep is cut short, or overtaken by another operation, after any one of its calls to the store.
"""

import os
import threading
from contextlib import suppress

import fsspec
import pytest

import routelake
from routelake.lake.format import keys
from routelake.lake.write.committer import Batch, Committer
from tests.lake import oracle
from tests.lake.common import failing, left_in_a_spool, watched
from tests.lake.job_history import PIECED, SHAPE, WHOLE, JobHistory, tender

# So that these short requests are cut and shared.
SHORT = {
    "write.resent_turns.MIN_ROWS": 2,
    "write.repeats.MIN_ROWS": 2,
    "write.shared_prefixes.MIN_ROWS": 8,
    "write.shared_prefixes._MIN_BLOCKS": 1,
}
# So that some files count as large, and the catalog has several parts and files.
SMALL = {
    "upkeep.compact_tokens.FILE_BYTES": 1000,
    "upkeep.compact_rollups.ROLLUP_COUNTS": 100,
    "upkeep.compact_parts._SMALLEST": 1,
    "upkeep.compaction_round.ENTRIES_IN_MEMORY": 8,
    "upkeep.passes.LISTING_SECONDS": 0,
    "format.checkpoint.ENTRIES_AT_ONCE": 4,
    "write.shared_prefixes.HELD_COMMITS": 3,
}


class Crash(BaseException):
    pass


class History(JobHistory):
    def __init__(self, seed, format_version, folder):
        super().__init__(seed, format_version)
        self.folder = folder
        self.stalled = []
        self.half_put = []  # what finishes each file that shows before its bytes
        self.cut_commits = set()
        self.spools = []

    def delete(self, request_id=None):
        request_id = request_id or self.random.choice(PIECED + WHOLE)
        for _, segments in self.spools:
            segments[:] = [segment for segment in segments if segment.request_id != request_id]
        super().delete(request_id)

    def die_with_a_spool(self):
        """The store fails at once, or only at the commit, when the data files are there."""
        segments, only_commits = [self.segment() for _ in range(2)], self.random.random() < 0.5

        def work(writer):
            for request_id, _, written in segments:
                written.append_to(writer, request_id, SHAPE)

        def fails(method, _):
            return method == "put_if_absent" or not only_commits

        self.spools.append((left_in_a_spool(self.url, self.folder, work, fails), segments))

    def send_a_spool(self):
        if self.spools:
            folder, segments = self.spools.pop(0)
            self.reopen()[1].writer(spool_folder=folder).close()
            self.oracle.segments += segments

    def stall(self):
        """A writer stores its data files, and stops before its commit: perhaps for ever."""
        segment = self.segment()
        batch, committer = Batch(), Committer(self.run._store, self.run._manifest)
        with self.run.writer() as writer:
            writer._queue.add = lambda entry, *_, **__: batch.segments.append(entry) or True
            segment.written.append_to(writer, segment.request_id, SHAPE)
        self.stalled.append((committer, committer.prepare(batch), segment))

    def resume(self):
        if self.stalled:
            committer, prepared, segment = self.stalled.pop()
            if committer.confirm(prepared):
                self.oracle.segments.append(segment)

    def show_part(self, key, data):
        return self.store.put_if_absent(key, data[: self.random.choice([0, self.random.randrange(len(data))])])

    def half_put_a_commit(self):
        self.stall()
        _, prepared, segment = self.stalled.pop()
        key = self.keys.commit(prepared.writer, prepared.sequence)

        def finish():
            self.store.put(key, prepared.data)
            self.cut_commits.remove(self.store.locate(key))
            self.oracle.segments.append(segment)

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
        if not self.oracle.has_expired and not self.half_put and not self.stalled and not self.spools:
            for key in self.random.sample(found := self.listed("expert_load"), min(len(found), 2)):
                if self.random.random() < 0.5:
                    self.store.delete([key])
                else:
                    self.store.put(key, self.store.get(key)[:-20])
            self.compact()

    def lose_a_closed_writers_folder(self):
        """`verify` says so, and upkeep leaves all that is needed once the folder is back."""
        segment = self.segment()
        before = set(self.listed("commits"))
        with self.run.writer() as writer:
            segment.written.append_to(writer, segment.request_id, SHAPE)
        lost = {key: self.store.get(key) for key in set(self.listed("commits")) - before}
        for writer_id, _ in filter(None, map(keys.parse_commit, lost)):
            fsspec.filesystem("memory").rm(self.store.locate(self.keys.area("commits") + writer_id), recursive=True)
        self.compact_and_gc()
        assert self.named_by_verify() > self.cut_commits
        for key, data in lost.items():
            self.store.put(key, data)
        self.oracle.segments.append(segment)

    def gc_on_a_full_disk(self):
        lake, full = self.reopen()[0], routelake.StorageError("No space left on device")
        with failing(lake, lambda method, *_: method.startswith("put") and full), suppress(routelake.StorageError):
            lake.gc(grace=0)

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
            writes = [self.append, self.sample, self.branch, self.restart, self.resume, self.finish_a_put]
            removals = [self.delete, self.delete_a_parent, self.compact, self.gc, self.compact_and_gc, self.tend]
            for operation in self.random.choices(writes + removals, k=self.random.randint(1, 3)):
                operation()

        self.disturbed(self.random.choice(UPKEEP), others)

    def overtaken_read(self):
        self.disturbed(lambda _, run: oracle.assert_reads_equal(run, self.oracle.requests()), self.compact_and_gc)

    def check_all(self):
        oracle.assert_views_equal(self.url, SHAPE, self.oracle.requests(), self.oracle.expired_load)
        assert self.named_by_verify() == self.cut_commits

    def named_by_verify(self):
        return {problem.message.split()[0] for problem in self.run.verify().problems}


def crash():
    raise Crash


UPKEEP = [lambda _, run: run.compact(), lambda lake, _: lake.gc(grace=0), lambda _, run: tender(run).tend()]
WEIGHTS = {
    History.append: 8,
    History.resend: 2,
    History.sample: 5,
    History.branch: 5,
    History.branch_before_its_parent: 3,
    History.locate: 2,
    History.fetch: 1,
    History.restart: 3,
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
    History.delete_a_parent: 2,
    History.delete_an_attempt: 1,
    History.tend: 4,
    History.age_out: 0.5,
    History.compact: 2,
    History.gc: 2,
    History.expire: 1,
    History.crash_in_upkeep: 2,
    History.overtaken_upkeep: 4,
    History.overtaken_read: 1,
    History.check_old_reader: 1,
    History.check_an_abandoned_attempt: 1.5,
    History.check_all: 1,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROUTELAKE_HISTORIES", 8))))
def test_get_routing_and_expert_load_equal_the_oracle_through_any_history(seed, monkeypatch, tmp_path):
    for name, value in (SHORT | SMALL if seed % 2 else SHORT).items():
        monkeypatch.setattr(f"routelake.lake.{name}", value)
    history = History(seed, 1 if seed % 4 == 2 or seed % 8 == 7 else 2, tmp_path)  # a restart upgrades it
    for operation in history.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=40):
        print(operation.__name__)
        operation(history)
        history.check(history.run)
    history.check_all()
    for writer, _ in history.writers:
        writer.close()
    history.compact_and_gc()
    history.check_all()
    history.check_an_abandoned_attempt()
    history.fetch()
    fsspec.filesystem("memory").rm(history.url, recursive=True)
