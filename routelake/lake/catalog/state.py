"""A run's catalog at one moment: its commits, and which of their entries are live."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from routelake.lake.catalog.checkpoint_reader import Checkpoint
from routelake.lake.catalog.liveness import Entries, sort_out
from routelake.lake.catalog.metrics import newest_metrics
from routelake.lake.format.checkpoint import Cursor
from routelake.lake.format.commit import NO_REQUEST, Commit, Kind, of_kind
from routelake.lake.format.timeline import Timeline
from routelake.lake.threads import PerProcess, cached_property


def named_requests(commits: Iterable[Commit]) -> set[str]:
    named = {request_id for item in commits for request_id in item.entries["request_id"].drop_null().to_pylist()}
    return named - {NO_REQUEST}


def _cursor_after(item: Commit) -> Cursor:
    sealed = bool(item.kinds & {Kind.SEAL, Kind.FENCE})
    holds = Kind.HOLD in item.kinds and not sealed
    held_from = of_kind(item.entries, Kind.HOLD)["target_sequence"][0].as_py() if holds else None
    return Cursor(item.sequence + 1, sealed, Kind.FENCE in item.kinds, held_from)


class _Index:
    """Request id to (commit number, row). It only grows, so a run's successive states share one."""

    def __init__(self) -> None:
        self._rows: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._indexed = 0
        self._lock = threading.Lock()

    def find(self, commits: Sequence[Commit], request_ids: Iterable[str]) -> list[pa.Table]:
        found = defaultdict(list)
        with self._lock:
            for number in range(self._indexed, len(commits)):
                for row, request_id in enumerate(commits[number].entries["request_id"].to_pylist()):
                    self._rows[request_id].append((number, row))
                self._indexed = number + 1
            for request_id in request_ids:
                for number, row in self._rows.get(request_id, ()):
                    if number < len(commits):
                        found[number].append(row)
        return [_rows_of(commits[number].entries, sorted(rows)) for number, rows in found.items()]


def _rows_of(entries: pa.Table, rows: list[int]) -> pa.Table:
    """A step's requests are mostly whole commits, and a slice copies nothing."""
    return entries.slice(rows[0], len(rows)) if rows[-1] - rows[0] < len(rows) else entries.take(rows)


class CatalogState:
    """A checkpoint, if there is one, and the commits after it, as seen at one moment. It never changes."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint = checkpoint
        self.commits: tuple[Commit, ...] = ()
        self.cursors: Mapping[str, Cursor] = checkpoint.head.cursors if checkpoint else {}
        self.timeline = Timeline()
        self.partial = False  # a catalog with a limit has left out later commits
        self._finished_attempt = checkpoint.head.attempt if checkpoint and checkpoint.head.finished else -1
        self._index = PerProcess(_Index)  # at a fork it may be half-way through an update

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties and their locks."""
        return {name: getattr(self, name) for name in vars(CatalogState())}

    @property
    def attempt(self) -> int:
        return self.timeline.attempt

    @property
    def finished(self) -> bool:
        """A rewind opens a finished run again, and ends the attempts before it."""
        return self.timeline.abandoned or self._finished_attempt >= self.attempt

    @property
    def checkpoint_number(self) -> int:
        return self.checkpoint.number if self.checkpoint else 0

    def cursor(self, writer: str) -> Cursor:
        return self.cursors.get(writer, Cursor())

    def after(self, new: Sequence[Commit], partial: bool = False) -> "CatalogState":
        if not new and partial == self.partial:
            return self
        state = self._copy()
        state.partial = partial
        state.commits = (*self.commits, *new)
        state.cursors = dict(self.cursors) | {
            writer: _cursor_after(item) for writer, item in {item.writer: item for item in new}.items()
        }
        for item in new:
            if Kind.FINISH in item.kinds:
                finished = of_kind(item.entries, Kind.FINISH)["attempt"].fill_null(0).to_pylist()
                state._finished_attempt = max(state._finished_attempt, *finished)
        return state

    def under(self, timeline: Timeline) -> "CatalogState":
        """The same entries, with other rewinds to say which are live."""
        if timeline == self.timeline:
            return self
        state = self._copy()
        state.timeline = timeline
        return state

    def as_of(self, attempt: int) -> "CatalogState":
        """The run as that attempt left it, less what has been deleted since. It makes no call."""
        return self if attempt >= self.attempt else self._as_of(attempt)

    @cached_property
    def _as_of(self) -> Callable[[int], "CatalogState"]:
        """A view is kept, so that what it has worked out lasts until the next commit."""
        return lru_cache(1)(partial(_until, self._copy()))

    def entries_of(self, request_ids: Collection[str]) -> pa.Table:
        """The live entries of these requests."""
        return self.all_entries_of(request_ids).live

    def all_entries_of(self, request_ids: Collection[str]) -> Entries:
        return sort_out(self.unsorted_entries_of(request_ids), self.timeline)

    def unsorted_entries_of(self, request_ids: Collection[str]) -> list[pa.Table]:
        """Those of all attempts, deleted ones too, as `sort_out` takes them."""
        wanted = set(request_ids)
        return self._checkpointed(wanted) + self._index().find(self.commits, wanted)

    @cached_property
    def metrics(self) -> pa.Table:
        """The columns attempt, step, name and value, with a row for each step and name."""
        logged = [of_kind(item.entries, Kind.METRIC) for item in self.commits if Kind.METRIC in item.kinds]
        deletes = [of_kind(item.entries, Kind.DELETE) for item in self.commits if Kind.DELETE in item.kinds]
        entries = sort_out(self._checkpointed({NO_REQUEST}) + logged + deletes, self.timeline)
        return newest_metrics(of_kind(entries.live, Kind.METRIC))

    @cached_property
    def everything(self) -> Entries:
        return sort_out(([self.checkpoint.entries] if self.checkpoint else []) + self._recent, self.timeline)

    @cached_property
    def unsettled(self) -> Entries:
        """All entries of the requests that may have hidden rows: those that compaction has not dealt with."""
        if self.checkpoint is None or self.timeline.abandoned:  # compaction settles only what is live
            return self.everything
        touched = named_requests(self.commits).union(self.checkpoint.head.unsettled)
        return sort_out(self._checkpointed(touched) + self._recent, self.timeline)

    def _copy(self) -> "CatalogState":
        state = CatalogState()
        vars(state).update(self.__getstate__())
        return state

    @property
    def _recent(self) -> list[pa.Table]:
        return [item.entries for item in self.commits]

    def _checkpointed(self, request_ids: set[str]) -> list[pa.Table]:
        return self.checkpoint.entries_of(request_ids) if self.checkpoint else []


def _until(state: CatalogState, attempt: int) -> CatalogState:
    return state.under(state.timeline.until(attempt))
