"""A writer's queue of batches.

One thread commits them in order, two encode the next ones meanwhile, and one spools those that wait too long.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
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
_SPOOL_SECONDS = 15.0  # how long past its timeout a flush waits for a disk that is slow too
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


class _State(Enum):
    """Of the queue."""

    OPEN = auto()
    PAUSED = auto()  # the process is dying of SIGTERM: `add` waits, since it could not keep what it took
    CLOSED = auto()  # `add` is refused, and the threads end once all is committed
    HALTED = auto()  # the interpreter is exiting: the threads end now


class _Stage(Enum):
    """Of a batch. It only moves down this list, and may skip stages."""

    FILLING = auto()  # it takes more entries; only the last batch does
    FULL = auto()
    ENCODING = auto()  # a thread has taken it, to encode it ahead of its turn
    SPOOLED = auto()  # it has left the memory
    COMMITTED = auto()


@dataclass(eq=False)
class _Item:
    due: float  # when to commit it
    stage: _Stage = _Stage.FILLING
    spool_by: float = math.inf  # set by a flush with a timeout
    batch: Batch | None = field(default_factory=Batch)  # None once it is only in the spool
    nbytes: int = 0  # in memory
    spooled: SpooledBatch | None = None
    prepared: Prepared | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)  # orders spooling against the put of the commit

    def stop_filling(self) -> None:
        if self.stage is _Stage.FILLING:
            self.stage = _Stage.FULL


@dataclass
class _Attempts:
    """The attempts at commits, numbered from 1, and the back-off between those that fail."""

    begun: int = 0
    awaited: int = 0  # a flush waits for this one, so no back-off comes before it
    failed: int = 0  # the one that raised `error`
    error: Exception | None = None  # of the last to end
    backoff: float = 0.0
    retry_at: float = 0.0

    def next_at(self) -> float:
        return self.retry_at if self.begun >= self.awaited else 0.0

    def fail(self, error: Exception) -> None:
        self.failed, self.error = self.begun, error
        self.backoff = min(2 * self.backoff, _MAX_BACKOFF) or _FIRST_BACKOFF
        self.retry_at = time.monotonic() + self.backoff

    def succeed(self) -> None:
        self.error, self.backoff, self.retry_at = None, 0.0, 0.0


class BatchQueue:
    def __init__(self, run: str, committer: Committer, spool: Spool, limits: Limits) -> None:
        self._run, self._committer, self._spool, self._limits = run, committer, spool, limits
        self._changed = threading.Condition()  # guards all below
        now = time.monotonic()
        self._queue = deque(
            _Item(now, _Stage.SPOOLED, batch=None, spooled=left, prepared=left.prepared()) for left in spool.adopt()
        )
        self._state = _State.OPEN
        self._memory_bytes = 0
        self._spool_bytes = sum(item.spooled.size for item in self._queue if item.spooled)
        self._stats = WriterStats()
        self._attempts = _Attempts()
        self._lost: FormatError | None = None  # for the next flush to report
        self._spool_full: str | None = None  # why, until there is reason to try again
        self._warned_full = False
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
                while self._state is _State.PAUSED:
                    self._changed.wait()
                if self._state is not _State.OPEN:
                    raise InputError("the writer is closed")
                if isinstance(self._attempts.error, NotFoundError):
                    raise NotFoundError(str(self._attempts.error))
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
                tail.stop_filling()
                self._changed.notify_all()
            self._start()
            return True

    def close(self) -> None:
        """Take no more entries, and seal the writer with its last commit."""
        with self._changed:
            if self._state in (_State.OPEN, _State.PAUSED):
                if self._threads:
                    tail, batch = self._tail()
                    batch.entries.append({"kind": Kind.SEAL})
                    tail.stop_filling()
                    self._make_due()
                self._state = _State.CLOSED
                self._changed.notify_all()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Commit what is queued, and let every `add` wait."""
        self._switch(_State.OPEN, _State.PAUSED)
        try:
            yield
        finally:
            self._switch(_State.PAUSED, _State.OPEN)

    def halt(self) -> None:
        """Stop trying, at the exit. A thread that is still inside Arrow when Python ends aborts the process."""
        with self._changed:
            self._state = _State.HALTED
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
            while waiting and waiting[-1].stage is not _Stage.COMMITTED:
                error = self._attempts.error if self._attempts.failed > earlier else None
                in_memory = sum(item.nbytes for item in waiting if item.stage is not _Stage.COMMITTED)
                spooling = in_memory and not self._spool_full
                give_up_at = deadline + _SPOOL_SECONDS if spooling else 0.0 if error else deadline
                if self._state is _State.HALTED or self._wait_until(give_up_at):
                    raise StorageError(f"{error or 'the store is slow'}; {self._held(in_memory)}") from error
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

    def _switch(self, old: _State, new: _State) -> None:
        with self._changed:
            if self._state is old:
                self._state = new
                self._make_due()
                self._changed.notify_all()

    def _tail(self) -> tuple[_Item, Batch]:
        if not self._queue or self._queue[-1].stage is not _Stage.FILLING:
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
        return bool(self._queue) if self._state is _State.CLOSED else self._state is not _State.HALTED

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
                with self._changed:
                    if self._attempts.error is None:
                        logger.warning("run %r: a commit failed and will be retried: %s", self._run, error)
                    self._attempts.fail(error)
                    self._spool_full = None  # the disk gets another try too
                    self._stats = replace(self._stats, retries=self._stats.retries + 1)
                    self._changed.notify_all()
            else:
                self._retire(item)

    def _next_to_commit(self) -> _Item | None:
        with self._changed:
            while self._has_work():
                if self._wait_until(max(self._queue[0].due, self._attempts.next_at()) if self._queue else math.inf):
                    self._attempts.begun += 1
                    self._queue[0].stop_filling()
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
            if self._state is _State.CLOSED and item is self._queue[-1]:
                batch.entries.append({"kind": Kind.SEAL})
        return batch if batch.segments or batch.entries else None

    def _retire(self, item: _Item) -> None:
        with item.lock:
            if item.spooled:
                item.spooled.remove()
            with self._changed:
                item.stage, item.batch, item.prepared = _Stage.COMMITTED, None, None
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
                    if item.stage is _Stage.FULL:
                        item.stage = _Stage.ENCODING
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
                elif self._wait_until(min(item.due + (0 if self._attempts.error else SLOW_SECONDS), item.spool_by)):
                    item.stop_filling()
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
            item.stage, item.spooled, item.batch, item.nbytes = _Stage.SPOOLED, spooled, None, 0
            self._changed.notify_all()
