"""The writer: checks each append, and hands it to the queue, which fuses and commits in the background."""

import asyncio
import logging
import math
import os
import threading
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cachetools import LRUCache
from numpy.typing import ArrayLike

from routelake import validation
from routelake.errors import InputError
from routelake.lake.format.commit import NO_REQUEST, Kind
from routelake.lake.format.hot_objects import HotKeys
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.metadata import SegmentMetadata, takes_keywords_of
from routelake.lake.format.packing import PackedRows
from routelake.lake.format.segment import Segment, build_segment
from routelake.lake.store import Store
from routelake.lake.write import exit_flush, spool
from routelake.lake.write.batch_queue import BatchQueue, WriterStats
from routelake.lake.write.committer import Committer
from routelake.lake.write.hot_writer import HotWriter
from routelake.lake.write.limits import Limits

if TYPE_CHECKING:
    from routelake.lake.run import Run

logger = logging.getLogger("routelake")

_ENTRY_BYTES = 2048  # what the Python objects of one entry take, roughly
_TOLD_REQUESTS = 65_536  # of which a writer remembers the attempt, where that is not its own


class Writer:
    """Made by `Run.writer`. Safe to share between threads; each process needs its own."""

    def __init__(
        self,
        run: "Run",
        source: str | None,
        limits: Limits,
        spool_folder: str | os.PathLike[str] | None,
        when_full: str,
        handle_sigterm: bool | None,
    ) -> None:
        if when_full not in ("wait", "drop"):
            raise InputError(f"when_full must be 'wait' or 'drop', not {when_full!r}")
        handle_sigterm = exit_flush.wants_handler(handle_sigterm)
        self.run = run
        self._source = None if source is None else validation.text("source", source)
        self._drops = when_full == "drop"
        self._pid = os.getpid()
        where = run._store, run._manifest
        folder = spool.default_folder() if spool_folder is None else Path(spool_folder)
        self._committer = committer = Committer(*where, limits.max_bytes // 8)
        self._attempt = committer.current_attempt()
        self._told: LRUCache[str, int] = LRUCache(_TOLD_REQUESTS)  # by request, for its annotations
        self._told_lock = threading.Lock()
        self._queue = BatchQueue(run.name, committer, spool.Spool(folder, *where), limits)
        self._hot = _hot_writer(run._store, run._manifest, limits)
        committer.on_landed = self._hot.add_commit if self._hot else None
        exit_flush.watch(self._queue, handle_sigterm)

    @property
    def stats(self) -> WriterStats:
        stats = self._own_queue().stats()
        return replace(stats, hot_puts=self._hot.puts, hot_misses=self._hot.misses) if self._hot else stats

    @takes_keywords_of(SegmentMetadata)
    def append(
        self, request_id: str, token_ids: ArrayLike | None, experts: ArrayLike | PackedRows, **metadata: Any
    ) -> None:
        """Add a segment: the whole sequence so far [N], and its routing from `start` on [N - 1 - start, layers, K].

        The keywords are the fields of `SegmentMetadata`. The arrays are checked and copied before this returns.
        It blocks only while the writer is full.
        """
        request_id = validation.text("request_id", request_id)
        if metadata.get("attempt") is None:
            metadata["attempt"] = self._attempt
        try:
            manifest = self._committer.manifest_for(metadata)
            segment = build_segment(manifest, request_id, token_ids, experts, self._source, **metadata)
        except InputError as error:
            raise InputError(f"request {request_id!r}: {error}") from None
        self._note_attempt(request_id, segment.info.attempt)
        if not self._add(segment, segment.nbytes + _ENTRY_BYTES, block=not self._drops):
            bare = segment.without_routing("dropped: the writer was full")
            kept = self._add(bare, bare.nbytes + _ENTRY_BYTES, block=False, reserve=True)
            self._queue.count_dropped(int(segment.rows.valid.sum()), segments=not kept)

    def annotate(self, request_id: str, /, **values: float) -> None:
        """Attach named numbers, such as a reward, to a request, before or after its routing arrives.

        They belong to the `attempt` with which this writer last appended the request, or else to the writer's own.
        """
        request_id = validation.text("request_id", request_id)
        self._own_queue()  # after a fork, the lock may be held for ever
        with self._told_lock:
            attempt = self._told.get(request_id, self._attempt)
        entry = {"kind": Kind.ANNOTATION, "request_id": request_id, "attempt": attempt}
        self._add_numbers(entry, "an annotation's name", f"request {request_id!r}", values)

    def log(self, step: int, /, **values: float) -> None:
        """Attach named numbers, such as the loss, to a step. SQL has them in the view `step_metrics`."""
        entry = {"kind": Kind.METRIC, "request_id": NO_REQUEST, "step": validation.whole_number("step", step)}
        self._add_numbers(entry, "a metric's name", f"step {step}", values)

    def _note_attempt(self, request_id: str, attempt: int | None) -> None:
        self._own_queue()
        with self._told_lock:
            if attempt is None or attempt == self._attempt:
                self._told.pop(request_id, None)
            else:
                self._told[request_id] = attempt

    def _add_numbers(self, entry: dict[str, Any], naming: str, owner: str, values: dict[str, float]) -> None:
        numbers = [
            (validation.text(naming, name), validation.number(f"{owner}: {name}", value))
            for name, value in values.items()
        ]
        entry = {"attempt": self._attempt, **entry, "annotations": numbers, "captured_at": datetime.now(UTC)}
        self._committer.manifest_for(entry).version.check(entry)
        self._add(entry, _ENTRY_BYTES, reserve=True)

    def _add(self, entry: Segment | dict[str, Any], nbytes: int, block: bool = True, reserve: bool = False) -> bool:
        batch = self._own_queue().add(entry, nbytes, block, reserve)
        if batch and self._hot and (isinstance(entry, Segment) or entry["kind"] == Kind.ANNOTATION):
            self._hot.add(entry, batch)
        return batch is not None

    def flush(self, timeout: float | None = None) -> None:
        """Return once all that was appended is committed. If it raises, the data is kept and tried again.

        After `timeout` seconds it puts what is not yet committed in the spool, and raises StorageError.
        """
        self._own_queue().flush(_checked(timeout))

    async def aflush(self, timeout: float | None = None) -> None:
        """`flush` for an event loop."""
        await asyncio.to_thread(self.flush, timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, and tell readers that this writer is done. If it raises, it can be called again."""
        timeout = _checked(timeout)
        self._own_queue().close()
        if self._hot:
            self._hot.close()
        self._queue.flush(timeout)
        exit_flush.forget(self._queue)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _flush_if_holding(self, request_ids: Collection[str]) -> None:
        if self._own_queue().may_hold(request_ids):
            self.flush()

    def _own_queue(self) -> BatchQueue:
        if os.getpid() != self._pid:
            raise InputError("this writer was made before a fork: call run.writer() in each process")
        return self._queue


def _hot_writer(store: Store, manifest: Manifest, limits: Limits) -> HotWriter | None:
    if store.hot_tier and manifest.format_version == 1:
        logger.warning("run %r does not use the hot tier until `routelake upgrade` has been run", manifest.name)
    elif store.hot_tier:
        return HotWriter(store.hot_tier, HotKeys.of(store.url, manifest.uid), manifest.shape, limits)
    return None


def _checked(timeout: float | None) -> float:
    return math.inf if timeout is None else validation.seconds("timeout", timeout)
