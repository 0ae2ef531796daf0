"""A writer's queue of batches.

One thread commits them in order, two encode the next ones meanwhile, and one spools those that wait too long.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from routelake.errors import FormatError, InputError, NotFoundError, StorageError
from routelake.lake.format.commit import Kind
from routelake.lake.format.segment import Segment
from routelake.lake.write.committer import Batch, Committer, Prepared
from routelake.lake.write.limits import Limits
from routelake.lake.write.spool import Spool, SpooledBatch, SpoolFullError

logger = logging.getLogger("routelake")

SLOW_SECONDS = 5.0  # a batch that has been due this long goes to the spool, as all do while the store is failing
_HALT_SECONDS = 3.0  # a thread that takes longer is waiting for the network, where it does no harm
_ENCODED_AHEAD = 2  # batches; with one, cores stand idle while its largest bucket is finished
_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0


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


@dataclass(eq=False)
class _Item:
    due: float
    batch: Batch | None = field(default_factory=Batch)  # None once it is only in the spool
    nbytes: int = 0  # in memory
    closed: bool = False  # it takes no more entries
    spooled: SpooledBatch | None = None
    prepared: Prepared | None = None
    encoded_ahead: bool = False
    done: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)  # orders spooling against the put of the commit


class BatchQueue:
    def __init__(self, run: str, committer: Committer, spool: Spool, limits: Limits) -> None:
        self._run, self._committer, self._spool, self._limits = run, committer, spool, limits
        self._changed = threading.Condition()  # guards all below
        now = time.monotonic()
        self._queue = deque(_Item(now, None, closed=True, spooled=s, prepared=s.prepared()) for s in spool.adopt())
        self._memory_bytes = 0
        self._spool_bytes = sum(item.spooled.size for item in self._queue if item.spooled)
        self._stats = WriterStats()
        self._attempts = 0
        self._failure: tuple[int, Exception] | None = None  # the last attempt to end, if it failed
        self._lost: FormatError | None = None  # for the next flush to report
        self._retry_at = 0.0
        self._retry_through = 0  # a flush waits for this attempt, so no back-off comes before it
        self._spool_full: str | None = None  # why, until there is reason to try again
        self._warned_full = False
        self._closed = self._halted = False
        self._threads: list[threading.Thread] = []
        if self._queue:
            logger.warning("run %r: sending %d batches that an earlier writer left in the spool", run, len(self._queue))
            self._start()
        else:
            spool.release()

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

    def add(self, entry: Segment | Mapping[str, Any], nbytes: int, block: bool = True, reserve: bool = False) -> bool:
        """Queue an entry. False if the spool is full too and `block` is not set. The `reserve` doubles the memory."""
        with self._changed:
            limit = self._limits.max_bytes * (2 if reserve else 1)
            while True:
                if self._closed:
                    raise InputError("the writer is closed")
                if self._failure and isinstance(self._failure[1], NotFoundError):
                    raise NotFoundError(str(self._failure[1]))
                if not self._memory_bytes or self._memory_bytes + nbytes <= limit:
                    break
                self._make_due()
                if self._spool_full and not block:
                    return False
                self._changed.wait()
            tail, batch = self._tail()
            if isinstance(entry, Segment):
                batch.segments.append(entry)
            else:
                batch.entries.append(entry)
            tail.nbytes += nbytes
            self._memory_bytes += nbytes
            if tail.nbytes >= self._limits.batch_bytes:
                self._make_due()
                tail.closed = True
                self._changed.notify_all()
            self._start()
            return True

    def close(self) -> None:
        """Take no more entries, and seal the writer with its last commit."""
        with self._changed:
            if self._threads and not self._closed:
                tail, batch = self._tail()
                batch.entries.append({"kind": Kind.SEAL})
                tail.closed = True
                self._make_due()
            self._closed = True

    def halt(self) -> None:
        """Stop trying, at the exit. A thread that is still inside Arrow when Python ends aborts the process."""
        with self._changed:
            self._halted = True
            self._changed.notify_all()
        deadline = time.monotonic() + _HALT_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def flush(self, patience: float | None = None) -> None:
        """Wait until all that is queued is committed. Raise once the store has failed and the spool has had its turn.

        With `patience`, a store that is only slow counts as failed, and no wait is longer than that many seconds.
        """
        begun = time.monotonic()
        with self._changed:
            waiting, attempts = list(self._queue), self._attempts
            self._make_due()
            self._retry_through = attempts + 1
            self._changed.notify_all()
            while waiting and not waiting[-1].done:
                failure = self._failure[1] if self._failure and self._failure[0] > attempts else None
                in_memory = sum(item.nbytes for item in waiting if not item.done)
                waited = 0.0 if patience is None else time.monotonic() - begun
                settled = not in_memory or self._spool_full or waited > (patience or 0.0)
                if self._halted or (settled and (failure or waited > SLOW_SECONDS)):
                    raise StorageError(f"{failure or 'the store is slow'}; {self._held(in_memory)}") from failure
                self._changed.wait(None if patience is None else 0.1)
            if self._lost:
                lost, self._lost = self._lost, None
                raise lost

    def _held(self, in_memory: int) -> str:
        if in_memory:
            why = self._spool_full or "there was no time"
            return (
                f"{in_memory:,} bytes are only in memory, not in the spool ({why}), and are lost if this process ends"
            )
        return f"the data is in the spool, {self._spool.folder}, for this writer or the run's next one here to send"

    def _tail(self) -> tuple[_Item, Batch]:
        if not self._queue or self._queue[-1].closed:
            self._queue.append(_Item(time.monotonic() + self._limits.batch_age))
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
        return not self._halted and (bool(self._queue) or not self._closed)

    def _wait_until(self, moment: float | None) -> bool:
        """True if the moment has come. Otherwise wait for it, or for any change."""
        left = None if moment is None else moment - time.monotonic()
        if left is not None and left <= 0:
            return True
        self._changed.wait(left and min(left, threading.TIMEOUT_MAX))
        return False

    def _commit_all(self) -> None:
        backoff = _FIRST_BACKOFF
        while item := self._next_to_commit():
            try:
                self._send(item)
            except Exception as error:  # whatever it is, the batch stays, and `flush` reports it
                with self._changed:
                    if self._failure is None:
                        logger.warning("run %r: a commit failed and will be retried: %s", self._run, error)
                    self._failure, self._spool_full = (self._attempts, error), None  # the disk gets another try too
                    self._stats = replace(self._stats, retries=self._stats.retries + 1)
                    self._retry_at = time.monotonic() + backoff
                    self._changed.notify_all()
                backoff = min(2 * backoff, _MAX_BACKOFF)
            else:
                self._retire(item)
                backoff = _FIRST_BACKOFF

    def _next_to_commit(self) -> _Item | None:
        with self._changed:
            while self._has_work():
                pause = self._retry_at if self._attempts >= self._retry_through else 0.0
                if self._wait_until(max(self._queue[0].due, pause) if self._queue else None):
                    self._attempts += 1
                    self._queue[0].closed = True
                    return self._queue[0]
            return None

    def _send(self, item: _Item) -> None:
        while item.prepared is None or not self._committer.confirm(item.prepared):
            item.prepared = None
            batch = item.batch or self._load(item)
            if batch is None:
                return
            prepared = self._committer.prepare(batch)
            with item.lock:
                item.prepared = prepared
                if item.spooled:
                    item.spooled.note(prepared)

    def _load(self, item: _Item) -> Batch | None:
        assert item.spooled is not None
        try:
            batch = item.spooled.load()
        except FormatError as error:
            logger.error("run %r: a batch is lost: %s", self._run, error)
            item.spooled.set_aside()
            self._lost = FormatError(f"a batch is lost: {error}")
            return None
        with self._changed:  # the spool keeps no seal, which would be wrong in another writer's hands
            if self._closed and item is self._queue[-1]:
                batch.entries.append({"kind": Kind.SEAL})
        return batch if batch.segments or batch.entries else None

    def _retire(self, item: _Item) -> None:
        with item.lock:
            if item.spooled:
                item.spooled.remove()
            with self._changed:
                item.done, item.batch, item.prepared = True, None, None
                self._queue.popleft()
                self._memory_bytes -= item.nbytes
                self._spool_bytes -= item.spooled.size if item.spooled else 0
                self._failure, self._spool_full, self._retry_at = None, None, 0.0
                seconds = time.monotonic() - item.due
                self._stats = replace(
                    self._stats,
                    commits=self._stats.commits + 1,
                    last_commit_seconds=seconds,
                    max_commit_seconds=max(seconds, self._stats.max_commit_seconds),
                )
                if not self._queue:
                    self._spool.release()
                self._changed.notify_all()

    def _encode_ahead(self) -> None:
        while batch := self._next_to_encode():
            with suppress(Exception):  # the commit thread will meet it too, and report it
                self._committer.encode(batch)
            del batch  # or an idle writer would hold it

    def _next_to_encode(self) -> Batch | None:
        with self._changed:
            while self._has_work():
                for item in islice(self._queue, 1, 1 + _ENCODED_AHEAD):
                    if item.closed and item.batch and not item.encoded_ahead:
                        item.encoded_ahead = True
                        return item.batch
                self._changed.wait()
            return None

    def _spool_all(self) -> None:
        while item := self._next_to_spool():
            with item.lock:
                if item.batch is not None:
                    self._write_to_spool(item, item.batch)

    def _next_to_spool(self) -> _Item | None:
        with self._changed:
            while self._has_work():
                item = None if self._spool_full else next((item for item in self._queue if item.batch), None)
                if item is None:
                    self._changed.wait()
                elif self._wait_until(item.due + (0 if self._failure else SLOW_SECONDS)):
                    item.closed = True
                    return item
            return None

    def _write_to_spool(self, item: _Item, batch: Batch) -> None:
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
            item.spooled = spooled
            item.batch, item.nbytes = None, 0
            self._changed.notify_all()
