"""A writer's queue of batches.

One thread commits them in order, two encode the next ones meanwhile, and one spools those that wait too long.
"""

import logging
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from routelake.errors import FormatError, InputError, NotFoundError, RouteLakeError, StorageError
from routelake.lake.format.commit import Kind
from routelake.lake.format.segment import Segment
from routelake.lake.write.batch_encoding import Batch
from routelake.lake.write.committer import Committer
from routelake.lake.write.limits import Limits
from routelake.lake.write.outdated import Entry, SpooledSegments
from routelake.lake.write.queue_states import Attempts, QueuedBatch, Stage, State
from routelake.lake.write.spool import Spool, SpoolFullError, UnreadableError, segments_in

logger = logging.getLogger("routelake")

SLOW_SECONDS = 5.0  # a batch that has been due this long goes to the spool, as all do while the store is failing
_SPOOL_SECONDS = 15.0  # how long past its timeout a flush waits for a disk that is slow too
_HALT_SECONDS = 3.0  # a thread that takes longer is waiting for the network, where it does no harm
_ENCODED_AHEAD = 3  # batches; with fewer, cores stand idle while the first is sent
ADOPT_SECONDS = 30.0  # between looks for what other writers have left in the spool since


@dataclass(frozen=True, kw_only=True)
class WriterStats:
    queued_batches: int = 0  # not yet committed, in memory or in the spool
    memory_bytes: int = 0
    spool_bytes: int = 0
    commits: int = 0
    last_commit_seconds: float = 0.0  # from when the batch was due
    max_commit_seconds: float = 0.0
    retries: int = 0  # failed attempts at a commit; boto3 has retried within each
    dropped_rows: int = 0
    dropped_segments: int = 0  # not even stored as missing
    hot_puts: int = 0  # segments that were put in the hot tier
    hot_misses: int = 0  # and that were not, so that readers waited for their commit


class BatchQueue:
    def __init__(self, run: str, committer: Committer, spool: Spool, limits: Limits) -> None:
        self._run, self._committer, self._spool, self._limits = run, committer, spool, limits
        self._changed = threading.Condition()  # guards all below
        self._queue: deque[QueuedBatch] = deque()
        self._state = State.OPEN
        self._memory_bytes = 0
        self._spool_bytes = 0
        self._stats = WriterStats()
        self._attempts = Attempts()
        self._skipped: RouteLakeError | None = None  # why a spooled batch was not sent, for the next flush to report
        self._spool_full: str | None = None  # why, until there is reason to try again
        self._warned_full = False
        self._threads: list[threading.Thread] = []
        self._adopt()

    def stats(self) -> WriterStats:
        with self._changed:
            held = {"memory_bytes": self._memory_bytes, "spool_bytes": self._spool_bytes}
            return replace(self._stats, queued_batches=len(self._queue), **held)

    def count_dropped(self, rows: int, segments: int) -> None:
        with self._changed:
            stats = self._stats
            if not stats.dropped_rows + stats.dropped_segments:
                logger.error("run %r: memory and spool are full, so routing is dropped; see writer.stats", self._run)
            rows, segments = stats.dropped_rows + rows, stats.dropped_segments + segments
            self._stats = replace(stats, dropped_rows=rows, dropped_segments=segments)

    def add(
        self, entry: Segment | Mapping[str, Any], nbytes: int, block: bool = True, reserve: bool = False
    ) -> QueuedBatch | None:
        """Queue an entry. None if the spool is full too and `block` is not set. The `reserve` doubles the memory."""
        with self._changed:
            limit = self._limits.queue_bytes * (2 if reserve else 1)
            while True:
                while self._state is State.PAUSED:
                    self._changed.wait()
                if self._state is not State.OPEN:
                    raise InputError("the writer is closed")
                if isinstance(self._attempts.error, NotFoundError):
                    raise NotFoundError(str(self._attempts.error))
                if not self._memory_bytes or self._memory_bytes + nbytes <= limit:
                    break
                self._make_due()
                if self._spool_full and not block:
                    return None
                self._changed.wait()
            tail, batch = self._tail()
            if isinstance(entry, Segment):
                batch.segments.append(entry)
            else:
                batch.entries.append(entry)
            tail.nbytes += nbytes
            self._memory_bytes += nbytes
            tail.likely_shared += self._committer.likely_shared(entry) if isinstance(entry, Segment) else 0
            if tail.nbytes - tail.likely_shared // 2 >= self._limits.batch_bytes:  # only half: they may not be
                self._make_due()
                tail.stop_filling()
                self._changed.notify_all()
            self._start()
            return tail

    def may_hold(self, request_ids: Collection[str]) -> bool:
        """Whether a segment of one of these requests is not yet committed. A batch in the spool may have any."""
        wanted = set(request_ids)
        with self._changed:
            batches = [item.batch for item in self._queue]
        return any(batch is None or any(each.info.request_id in wanted for each in batch.segments) for batch in batches)

    def close(self) -> None:
        """Take no more entries, and seal the writer with its last commit."""
        with self._changed:
            if self._state in (State.OPEN, State.PAUSED):
                if self._threads:
                    tail, batch = self._tail()
                    batch.entries.append({"kind": Kind.SEAL})
                    tail.stop_filling()
                    self._make_due()
                self._state = State.CLOSED
                self._changed.notify_all()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Commit what is queued, and let every `add` wait."""
        self._switch(State.OPEN, State.PAUSED)
        try:
            yield
        finally:
            self._switch(State.PAUSED, State.OPEN)

    def halt(self) -> None:
        """Stop trying, at the exit. A thread that is still inside Arrow when Python ends aborts the process."""
        with self._changed:
            self._state = State.HALTED
            self._changed.notify_all()
        deadline = time.monotonic() + _HALT_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def flush(self, timeout: float) -> None:
        """Wait until all that is queued is committed.

        Raise once the store has failed or the time is up, and the spool has had its turn.
        """
        now = time.monotonic()
        deadline = now + timeout
        with self._changed:
            waiting, earlier = list(self._queue), self._attempts.begun
            for item in waiting:  # early, so that the spool is done at the deadline
                item.spool_by = min(item.spool_by, now + timeout / 2)
            self._make_due()
            self._attempts.awaited = earlier + 1
            self._changed.notify_all()
            while waiting and waiting[-1].stage is not Stage.COMMITTED:
                error = self._attempts.error if self._attempts.failed > earlier else None
                in_memory = sum(item.nbytes for item in waiting if item.stage is not Stage.COMMITTED)
                spooling = in_memory and not self._spool_full
                give_up_at = deadline + _SPOOL_SECONDS if spooling else 0.0 if error else deadline
                if self._state is State.HALTED or self._wait_until(give_up_at):
                    raise StorageError(f"{error or 'the store is slow'}; {self._held(in_memory)}") from error
            if self._skipped:
                skipped, self._skipped = self._skipped, None
                raise skipped

    def _adopt(self) -> None:
        """Put what dead writers left at the front. A restarted engine's last writer may end after its new one began."""
        left, now = self._spool.adopt(), time.monotonic()
        self._adopt_at = now + ADOPT_SECONDS
        if left:
            logger.warning("run %r: sending %d batches that an earlier writer left in the spool", self._run, len(left))
            with self._changed:
                self._queue.extendleft(QueuedBatch(now, Stage.SPOOLED, batch=None, spooled=each) for each in left[::-1])
                self._spool_bytes += sum(each.size for each in left)
                self._start()

    def _held(self, in_memory: int) -> str:
        if in_memory:
            why = self._spool_full or "there was no time"
            return (
                f"{in_memory:,} bytes are only in memory, not in the spool ({why}), and are lost if this process ends"
            )
        return f"the data is in the spool, {self._spool.folder}, for this writer or the run's next one here to send"

    def _switch(self, old: State, new: State) -> None:
        with self._changed:
            if self._state is old:
                self._state = new
                self._make_due()
                self._changed.notify_all()

    def _tail(self) -> tuple[QueuedBatch, Batch]:
        if not self._queue or self._queue[-1].stage is not Stage.FILLING:
            batch = Batch(threads=self._limits.threads)
            self._queue.append(QueuedBatch(time.monotonic() + self._limits.batch_age, batch=batch))
            self._changed.notify_all()
        tail = self._queue[-1]
        assert tail.batch is not None
        return tail, tail.batch

    def _make_due(self) -> None:
        """The tail stays open until a thread takes it, so that many callers' flushes share one commit."""
        now = time.monotonic()
        if self._queue and self._queue[-1].due > now:
            self._queue[-1].due = now
            self._changed.notify_all()

    def _start(self) -> None:
        if not self._threads:
            for name, work in (
                ("commit", self._commit_all),
                *[("encode", self._encode_ahead)] * _ENCODED_AHEAD,
                ("spool", self._spool_all),
            ):
                self._threads.append(threading.Thread(target=work, name=f"routelake-{name}", daemon=True))
                self._threads[-1].start()

    def _has_work(self) -> bool:
        return bool(self._queue) if self._state is State.CLOSED else self._state is not State.HALTED

    def _wait_until(self, moment: float) -> bool:
        """True if the moment has come. Otherwise wait for it, or for any change."""
        if (left := moment - time.monotonic()) <= 0:
            return True
        self._changed.wait(min(left, threading.TIMEOUT_MAX))
        return False

    def _commit_all(self) -> None:
        while item := self._next_to_commit():
            try:
                self._send(item)
            except Exception as error:  # whatever it is, the batch stays, and `flush` reports it
                traceback.clear_frames(error.__traceback__)  # which would keep the batch and its files in memory
                with self._changed:
                    if self._attempts.error is None:
                        logger.warning("run %r: a commit failed and will be retried: %s", self._run, error)
                    self._attempts.fail(error)
                    self._spool_full = None  # the disk gets another try too
                    self._stats = replace(self._stats, retries=self._stats.retries + 1)
                    self._changed.notify_all()
            else:
                self._retire(item)
                if self._state is State.OPEN and time.monotonic() >= self._adopt_at:
                    self._adopt()

    def _next_to_commit(self) -> QueuedBatch | None:
        with self._changed:
            while self._has_work():
                if self._wait_until(max(self._queue[0].due, self._attempts.next_at()) if self._queue else math.inf):
                    self._attempts.begun += 1
                    self._queue[0].stop_filling()
                    return self._queue[0]
            return None

    def _send(self, item: QueuedBatch) -> None:
        if item.prepared is None and item.spooled:
            item.prepared = item.spooled.prepared()
        while item.prepared is None or not self._committer.confirm(item.prepared, self._spool_of(item)):
            item.prepared = None
            batch = item.batch or self._load(item)
            if batch is None:
                return
            adopted = item.spooled is not None and item.spooled.adopted
            prepared = self._committer.prepare(batch, self._spool_of(item), adopted)
            with item.lock:
                item.prepared = prepared
                if item.spooled:
                    item.spooled.note(prepared)

    def _spool_of(self, item: QueuedBatch) -> SpooledSegments | None:
        return self._spooled_segments if item.spooled else None

    def _spooled_segments(self, request_ids: Collection[str]) -> list[Entry]:
        with self._changed:
            batches = [item.spooled for item in self._queue if item.spooled]
        return segments_in(batches, request_ids)

    def _load(self, item: QueuedBatch) -> Batch | None:
        assert item.spooled is not None
        try:
            batch = item.spooled.load(self._limits.threads)
        except FormatError as error:
            logger.error("run %r: a batch is lost: %s", self._run, error)
            item.spooled.set_aside()
            self._skipped = FormatError(f"a batch is lost: {error}")
            return None
        except UnreadableError as error:
            logger.error("run %r: %s", self._run, error)
            if not item.spooled.adopted:  # a flush vouches for this writer's own appends
                self._skipped = StorageError(str(error))
            return None
        with self._changed:  # the spool keeps no seal, which would be wrong in another writer's hands
            if self._state is State.CLOSED and item is self._queue[-1]:
                batch.entries.append({"kind": Kind.SEAL})
        return batch if batch.segments or batch.entries else None

    def _retire(self, item: QueuedBatch) -> None:
        with item.lock:
            if item.spooled:
                self._spool.remove(item.spooled)
            with self._changed:
                item.stage, item.batch, item.prepared = Stage.COMMITTED, None, None
                self._queue.popleft()
                self._memory_bytes -= item.nbytes
                self._spool_bytes -= item.spooled.size if item.spooled else 0
                self._attempts.succeed()
                self._spool_full = None
                seconds = time.monotonic() - item.due
                self._stats = replace(
                    self._stats,
                    commits=self._stats.commits + 1,
                    last_commit_seconds=seconds,
                    max_commit_seconds=max(seconds, self._stats.max_commit_seconds),
                )
                self._changed.notify_all()

    def _encode_ahead(self) -> None:
        while batches := self._next_to_encode():
            with suppress(Exception):  # the commit thread will meet it too, and report it
                self._committer.encode(batches[-1], after=batches[:-1])
            del batches  # or an idle writer would hold them

    def _next_to_encode(self) -> list[Batch] | None:
        """The last is the one to encode. The others are to land before it."""
        with self._changed:
            while self._has_work():
                for number, item in enumerate(islice(self._queue, 1, 1 + _ENCODED_AHEAD), 1):
                    fits = sum(each.nbytes for each in islice(self._queue, number)) <= self._limits.ahead_bytes
                    if item.stage is Stage.FULL and fits and not self._attempts.error:  # or it is bound for the spool
                        item.stage = Stage.ENCODING
                        return [each.batch for each in islice(self._queue, number + 1) if each.batch]
                self._changed.wait()
            return None

    def _spool_all(self) -> None:
        while item := self._next_to_spool():
            with item.lock:
                if item.batch is not None:
                    self._write_to_spool(item, item.batch)

    def _next_to_spool(self) -> QueuedBatch | None:
        with self._changed:
            while self._has_work():
                item = None if self._spool_full else next((item for item in self._queue if item.batch), None)
                if item is None:
                    self._changed.wait()
                elif self._wait_until(min(item.due + (0 if self._attempts.error else SLOW_SECONDS), item.spool_by)):
                    item.stop_filling()
                    return item
            return None

    def _write_to_spool(self, item: QueuedBatch, batch: Batch) -> None:
        try:
            spooled = self._spool.write(batch, item.prepared, self._limits.spool_bytes - self._spool_bytes)
        except Exception as error:  # whatever it is, `flush` must not wait for this thread for ever
            why = str(error) if isinstance(error, SpoolFullError) else repr(error)
            with self._changed:
                if not self._warned_full:
                    logger.warning("run %r: the spool, %s, takes no more: %s", self._run, self._spool.folder, why)
                self._spool_full, self._warned_full = why, True
                self._changed.notify_all()
            return
        with self._changed:
            self._memory_bytes -= item.nbytes
            self._spool_bytes += spooled.size
            item.stage, item.spooled, item.batch, item.nbytes = Stage.SPOOLED, spooled, None, 0
            self._changed.notify_all()
