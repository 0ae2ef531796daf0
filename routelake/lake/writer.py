"""The writer: checks each append, fuses appends into batches, and commits them from a thread of its own."""

import asyncio
import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from routelake.lake import checks
from routelake.lake.commit import Kind
from routelake.lake.errors import InputError, RouteLakeError, StorageError
from routelake.lake.packing import PackedRows
from routelake.lake.publisher import Batch, Publisher
from routelake.lake.segment import Segment, build_segment
from routelake.lake.shape import whole_number

if TYPE_CHECKING:
    from routelake.lake.run import Run

logger = logging.getLogger("routelake")

_ENTRY_BYTES = 2048  # what the Python objects of one entry take, roughly
_MAX_BACKOFF = 30.0
_STAMP_SECONDS = 5.0  # segments this close share a time of capture, and so a rollup cell


@dataclass
class _Queued:
    batch: Batch = field(default_factory=Batch)
    opened: float = field(default_factory=time.monotonic)
    nbytes: int = 0
    closed: bool = False  # it takes no more entries, and is due


class Writer:
    """Made by `Run.writer`. Safe to share between threads; each process needs its own."""

    def __init__(self, run: "Run", publisher: Publisher, batch_bytes: int, batch_age: float, max_bytes: int) -> None:
        self.run = run
        self._publisher = publisher
        self._batch_bytes = whole_number("batch_bytes", batch_bytes, 1)
        self._batch_age = checks.seconds("batch_age", batch_age)
        self._max_bytes = whole_number("max_bytes", max_bytes, 1)
        self._pid = os.getpid()
        self._changed = threading.Condition()  # guards all below
        self._queue: deque[_Queued] = deque()
        self._queued_bytes = 0
        self._committed = 0  # batches
        self._attempts = 0
        self._failure: tuple[int, Exception] | None = None  # the last attempt to end, if it failed
        self._retry_at = 0.0
        self._stamp = datetime.min.replace(tzinfo=UTC)
        self._thread: threading.Thread | None = None
        self._closed = False

    def append(
        self,
        request_id: str,
        token_ids: ArrayLike | None,
        experts: ArrayLike | PackedRows,
        *,
        start: int = 0,
        prompt_tokens: int | None = None,
        cached_tokens: int = 0,
        logprobs: ArrayLike | None = None,
        step: int | None = None,
        policy_version: ArrayLike | str | None = None,
        group: str | int | None = None,
        labels: Mapping[str, Any] | None = None,
        final: bool = True,
        finish_reason: str | None = None,
        missing_reason: str | None = None,
    ) -> None:
        """Add a segment: the whole sequence so far [N], and its routing from `start` on [N - 1 - start, layers, K].

        The arrays are checked and copied before this returns. It blocks only while `max_bytes` are waiting.
        """
        request_id = checks.text("request_id", request_id)
        try:
            segment = build_segment(
                self.run._manifest,
                request_id,
                token_ids,
                experts,
                start=start,
                prompt_tokens=prompt_tokens,
                cached_tokens=cached_tokens,
                logprobs=logprobs,
                step=step,
                policy_version=policy_version,
                group=group,
                labels=labels,
                final=final,
                finish_reason=finish_reason,
                missing_reason=missing_reason,
            )
        except InputError as error:
            raise InputError(f"request {request_id!r}: {error}") from None
        self._enqueue(segment, segment.nbytes + _ENTRY_BYTES)

    def annotate(self, request_id: str, /, **values: float) -> None:
        """Attach named numbers, such as a reward, to a request, before or after its routing arrives."""
        request_id = checks.text("request_id", request_id)
        annotations = [
            (checks.text("an annotation's name", name), checks.number(f"request {request_id!r}: {name}", value))
            for name, value in values.items()
        ]
        self._enqueue({"kind": Kind.ANNOTATION, "request_id": request_id, "annotations": annotations}, _ENTRY_BYTES)

    def flush(self) -> None:
        """Return once all that was appended is committed. If it raises, the data is kept and tried again."""
        self._check_process()
        with self._changed:
            target = self._committed + len(self._queue)
            attempts = self._hurry()
            while self._committed < target:
                self._wait(attempts, f"what was appended is still held ({self._queued_bytes:,} bytes), to be retried")

    async def aflush(self) -> None:
        """`flush` for an event loop."""
        await asyncio.to_thread(self.flush)

    def close(self) -> None:
        """Flush, and tell readers that this writer is done. If it raises, it can be called again."""
        self._check_process()
        with self._changed:
            if not self._closed and self._thread:
                self._tail().batch.entries.append({"kind": Kind.SEAL})
            self._closed = True
        self.flush()
        atexit.unregister(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise InputError("this writer was made before a fork: call run.writer() in each process")

    def _enqueue(self, entry: Segment | Mapping[str, Any], nbytes: int) -> None:
        self._check_process()
        with self._changed:
            attempts = None
            while self._queue and self._queued_bytes + nbytes > self._max_bytes and not self._closed:
                attempts = self._hurry() if attempts is None else attempts
                self._wait(attempts, "the writer is full, so this call stored nothing; earlier ones are still held")
            if self._closed:
                raise InputError("the writer is closed")
            tail = self._tail()
            if isinstance(entry, Segment):
                now = datetime.now(UTC)
                if not tail.batch.segments or (now - self._stamp).total_seconds() > _STAMP_SECONDS:
                    self._stamp = now
                tail.batch.segments.append((entry, self._stamp))
            else:
                tail.batch.entries.append(entry)
            tail.nbytes += nbytes
            self._queued_bytes += nbytes
            if tail.nbytes >= self._batch_bytes:
                tail.closed = True
                self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._commit_forever, name="routelake-writer", daemon=True)
                self._thread.start()
                atexit.register(self._close_at_exit)

    def _tail(self) -> _Queued:
        if not self._queue or self._queue[-1].closed:
            self._queue.append(_Queued())
            self._changed.notify_all()
        return self._queue[-1]

    def _hurry(self) -> int:
        """Make all that is queued due now, and return the number of attempts begun before."""
        if self._queue:
            # Behind a batch in flight the tail stays open, so that many threads' flushes share one commit.
            self._queue[-1].opened = -float("inf")
        self._retry_at = 0.0
        self._changed.notify_all()
        return self._attempts

    def _wait(self, attempts: int, consequence: str) -> None:
        """Wait for a change, unless an attempt after the first `attempts` has failed."""
        if self._failure:
            attempt, error = self._failure
            if attempt > attempts:
                raise StorageError(f"{error}; {consequence}") from error
            self._retry_at = 0.0
            self._changed.notify_all()
        self._changed.wait()

    def _commit_forever(self) -> None:
        backoff = 0.5
        while head := self._next_due():
            try:
                self._publisher.publish(head.batch)
            except Exception as error:  # whatever it is, the batch stays, and `flush` reports it
                with self._changed:
                    if self._failure is None:
                        logger.warning("run %r: a commit failed and will be retried: %s", self.run.name, error)
                    self._failure = self._attempts, error
                    self._retry_at = time.monotonic() + backoff
                    self._changed.notify_all()
                backoff = min(2 * backoff, _MAX_BACKOFF)
            else:
                with self._changed:
                    self._queued_bytes -= self._queue.popleft().nbytes
                    self._committed += 1
                    self._failure = None
                    self._changed.notify_all()
                backoff = 0.5
            del head  # or an idle writer would hold its last batch

    def _next_due(self) -> _Queued | None:
        with self._changed:
            while self._queue or not self._closed:
                delay = None
                if self._queue:
                    head = self._queue[0]
                    delay = (self._retry_at if head.closed else head.opened + self._batch_age) - time.monotonic()
                    if not delay > 0:
                        head.closed = True
                        self._attempts += 1
                        return head
                self._changed.wait(delay and min(delay, threading.TIMEOUT_MAX))
            return None

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            try:
                self.close()
            except RouteLakeError as error:
                cause = error.__cause__ or error
                logger.error(
                    "run %r: %d bytes of routing are lost at exit: %s", self.run.name, self._queued_bytes, cause
                )
