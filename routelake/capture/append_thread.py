"""The background thread that takes gathered rows off the device and appends them to the writer."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from routelake.capture.request import Counters, Request
from routelake.capture.row_checks import ABORTED, Piece, RowChecker
from routelake.capture.staging import Downloader, Staging
from routelake.errors import InputError
from routelake.lake.format.metadata import SegmentMetadata
from routelake.lake.write.writer_process import AnyWriter

logger = logging.getLogger("routelake.capture")

# Preempted requests' rows wait in host memory until the request ends. Beyond this they are dropped.
MAX_HELD_BYTES = 8 * 2**30
# Rows leave the device ahead of the writer, so that a burst of finishes finds room: up to this many stagings' worth.
_STAGINGS_AHEAD = 4
# Waking this thread would cost the stepping thread a system call, and then the GIL just as it launches its next step.
_POLL_SECONDS = 0.05
# An eager forward pass needs the GIL for each kernel that it launches. Rows wait this long for a better moment.
_PATIENCE_SECONDS = 0.5


@dataclass(slots=True)
class Item:
    """One request's part in a hand-off."""

    action: Literal["store", "hold", "drop", "skip"]
    request: Request
    handle: str
    num_tokens: int
    token_ids: Any  # the engine's own list, which may have grown since, or our copy of its array
    logprobs: Any
    labels: Any
    finish_reason: str | None
    cuts: Sequence[int] = ()  # the spans that were to be gathered
    offset: int | None = None  # their region of the staging, unless there was no room
    num_words: int = 0
    first_epochs: Sequence[int] = ()
    words: NDArray[np.int64] | Exception | None = None  # that region on the host, or why it did not arrive


@dataclass(slots=True)
class Batch:
    items: list[Item]
    staging: Staging
    reserved: int  # the staging's `reserved` after the last item
    written: torch.Event | None
    downloaded: threading.Event | None = None


class AppendThread:
    def __init__(self, writer: AnyWriter, checker: RowChecker, device: torch.device, staging_bytes: int) -> None:
        self.counters = Counters()
        self.tokens_done = 0
        self._writer = writer
        self._checker = checker
        self._downloader = Downloader(device)
        self._held: dict[str, list[Piece]] = {}
        self._held_bytes = 0
        self._error: Exception | None = None
        self._reasons_logged: set[str] = set()
        self._lock = threading.Lock()
        self.hurry = threading.Event()  # look now, and not only at the next poll
        self.engine_is_launching = False
        self._patient_until = 0.0
        self._queue: deque[Batch | threading.Event | Literal["forget", "stop"]] = deque()
        self._downloaded: deque[Item | threading.Event | Literal["forget", "stop"]] = deque()
        self._downloaded_bytes, self._max_downloaded_bytes = 0, _STAGINGS_AHEAD * staging_bytes
        self.put = self._queue.append
        self._thread = threading.Thread(target=self._run, name="routelake-capture", daemon=True)
        self._thread.start()
        atexit.register(self.drain)

    def drain(self) -> None:
        """Wait until all that was put has been handed to the writer."""
        if self._thread.is_alive():
            done = threading.Event()
            self.put(done)
            self.hurry.set()
            done.wait()

    def stop(self) -> None:
        self.put("stop")
        self.hurry.set()
        self._thread.join()
        atexit.unregister(self.drain)

    def raise_error(self) -> None:
        """Raise the first error since the last call, if any."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def lose(self, request_id: object, num_rows: int, error: Exception) -> None:
        """Count a request that will not be stored. Any thread may call this."""
        self._count(lost_requests=1, rows_dropped=num_rows)
        if self._error is None:
            self._error = error
            logger.error("request %r was not recorded: %s (see the counters for later ones)", request_id, error)

    def _count(self, **amounts: int) -> None:
        with self._lock:
            totals = {name: getattr(self.counters, name) + amount for name, amount in amounts.items()}
            self.counters = replace(self.counters, **totals)

    def _run(self) -> None:
        self._downloader.adopt_thread()
        while (job := self._next()) != "stop":
            if isinstance(job, Item):
                self._take(job)
            elif isinstance(job, threading.Event):
                job.set()
            else:
                self._held, self._held_bytes = {}, 0
            del job  # or its rows would stay in memory while the queue is empty

    def _next(self) -> Item | threading.Event | str:
        while True:
            if not self.engine_is_launching or time.monotonic() > self._patient_until:
                self._download_ahead()
                if self._downloaded:
                    return self._downloaded.popleft()
            if not self._queue and not self._downloaded:
                self._patient_until = time.monotonic() + _PATIENCE_SECONDS
            if self.hurry.wait(_POLL_SECONDS):
                self.hurry.clear()
                self._patient_until = 0.0

    def _download_ahead(self) -> None:
        while self._queue and self._downloaded_bytes < self._max_downloaded_bytes:
            if isinstance(job := self._queue.popleft(), Batch):
                self._download(job)
            else:
                self._downloaded.append(job)

    def _download(self, batch: Batch) -> None:
        for item in batch.items:
            if item.offset is not None:
                try:
                    region = batch.staging.words[item.offset : item.offset + item.num_words]
                    item.words = self._downloader.fetch(region, batch.written)
                except Exception as error:
                    item.words = error
                self._downloaded_bytes += 8 * item.num_words
        self._downloaded += batch.items
        batch.staging.released = batch.reserved
        if batch.downloaded is not None:
            batch.downloaded.set()

    def _take(self, item: Item) -> None:
        try:
            self._take_item(item)
        except Exception as error:  # the engine carries on; `flush` and `close` raise it
            self.lose(item.request.request_id, max(item.num_tokens - 1 - item.request.start, 0), error)
        self.tokens_done += item.num_tokens
        self._downloaded_bytes -= 0 if item.offset is None else 8 * item.num_words

    def _take_item(self, item: Item) -> None:
        pieces = self._held.pop(item.handle, [])
        self._held_bytes -= _num_bytes(pieces)
        if isinstance(item.words, Exception):
            raise item.words
        if item.cuts:
            fits = item.action != "hold" or self._held_bytes + _num_bytes(pieces) + 8 * item.num_words <= MAX_HELD_BYTES
            pieces.append(Piece(item.cuts, item.words if fits else None, item.first_epochs))
        if item.action == "hold":
            self._held[item.handle] = pieces
            self._held_bytes += _num_bytes(pieces)
        elif item.action == "skip":
            self._count(rows_dropped=max(item.num_tokens - 1 - item.request.start, 0))
        else:
            self._store(item, pieces)

    def _store(self, item: Item, pieces: list[Piece]) -> None:
        request = item.request
        token_ids = np.asarray(item.token_ids[: item.num_tokens])
        if len(token_ids) < item.num_tokens:
            raise InputError(f"request {request.request_id!r}: its list of token ids was cut after it had finished")
        if token_ids.ndim != 1 or token_ids.dtype.kind not in "iu":
            raise InputError(f"request {request.request_id!r}: token_ids must be a list of at least one integer")
        dropped = item.action == "drop"
        rows = self._checker.join([] if dropped else pieces, token_ids.astype(np.int64, copy=False), request.start)
        num_rows = len(rows.packed.valid)
        num_captured = int(np.count_nonzero(rows.packed.valid)) if rows.missing_reason else num_rows
        reason, num_dropped = (ABORTED, num_rows) if dropped and num_rows else (rows.missing_reason, rows.num_dropped)
        metadata = SegmentMetadata.of(
            request,
            logprobs=item.logprobs,
            labels=item.labels,
            finish_reason=item.finish_reason,
            policy_version=rows.policy_version,
            missing_reason=reason,
        )
        self._writer.append(request.request_id, token_ids, rows.packed, **metadata.keywords())
        if not self.counters.requests:  # the writer may have registered its own exit handler, and ours must run first
            atexit.register(self.drain)
        num_missing = num_rows - num_captured - num_dropped
        self._count(requests=1, rows_captured=num_captured, rows_missing=num_missing, rows_dropped=num_dropped)
        if reason and not dropped and reason not in self._reasons_logged and len(self._reasons_logged) < 100:
            self._reasons_logged.add(reason)
            message = "request %r lacks %d of its %d rows: %s (see the counters for later ones)"
            logger.warning(message, request.request_id, num_rows - num_captured, num_rows, reason)


def _num_bytes(pieces: list[Piece]) -> int:
    return sum(piece.words.nbytes for piece in pieces if piece.words is not None)
