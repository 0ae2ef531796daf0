"""A run's catalog at one moment: its commits, and which of their entries are live."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.checkpoint_reader import Checkpoint
from routelake.lake.format import commit
from routelake.lake.format.checkpoint import Cursor
from routelake.lake.format.commit import Commit, Kind, of_kind
from routelake.lake.threads import PerProcess, cached_property


class Entries(NamedTuple):
    live: pa.Table
    deleted: pa.Table


def _apply_deletes(tables: list[pa.Table]) -> Entries:
    """A delete carries its target's request id, so all entries of some requests are enough to tell which are live."""
    entries = pa.concat_tables(tables).combine_chunks() if tables else commit.EMPTY
    deletes = of_kind(entries, Kind.DELETE)
    if not len(deletes):
        return Entries(entries, commit.EMPTY)
    hit = pc.is_in(_ids(entries, commit.ID_COLUMNS), _ids(deletes, commit.TARGET_COLUMNS))
    return Entries(entries.filter(pc.invert(hit)), entries.filter(hit))


def _ids(entries: pa.Table, columns: list[str]) -> pa.Array:
    return pc.binary_join_element_wise(*(entries[name].cast(pa.string()) for name in columns), "/").combine_chunks()


def named_requests(commits: Iterable[Commit]) -> set[str]:
    return {request_id for item in commits for request_id in item.entries["request_id"].drop_null().to_pylist()}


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
        tables = ((commits[number].entries, rows) for number, rows in found.items())
        return [entries.slice(rows[0], 1) if len(rows) == 1 else entries.take(rows) for entries, rows in tables]


class CatalogState:
    """A checkpoint, if there is one, and the commits after it, as seen at one moment. It never changes."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint = checkpoint
        self.commits: tuple[Commit, ...] = ()
        self.cursors: Mapping[str, Cursor] = checkpoint.head.cursors if checkpoint else {}
        self.finished: bool = checkpoint.head.finished if checkpoint else False
        self._index = PerProcess(_Index)  # at a fork it may be half-way through an update

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("everything", "unsettled")}

    @property
    def checkpoint_number(self) -> int:
        return self.checkpoint.number if self.checkpoint else 0

    def cursor(self, writer: str) -> Cursor:
        return self.cursors.get(writer, Cursor())

    def after(self, new: Sequence[Commit]) -> "CatalogState":
        if not new:
            return self
        state = CatalogState(self.checkpoint)
        state.commits = (*self.commits, *new)
        state.cursors = dict(self.cursors) | {
            item.writer: Cursor(item.sequence + 1, bool(item.kinds & {Kind.SEAL, Kind.FENCE}), Kind.FENCE in item.kinds)
            for item in new
        }
        state.finished = self.finished or any(Kind.FINISH in item.kinds for item in new)
        state._index = self._index
        return state

    def entries_of(self, request_ids: Collection[str]) -> pa.Table:
        """The live entries of these requests."""
        wanted = set(request_ids)
        return _apply_deletes(self._checkpointed(wanted) + self._index().find(self.commits, wanted)).live

    @cached_property
    def everything(self) -> Entries:
        return _apply_deletes(([self.checkpoint.entries] if self.checkpoint else []) + self._recent)

    @cached_property
    def unsettled(self) -> Entries:
        """All entries of the requests that may have hidden rows: those that compaction has not dealt with."""
        if self.checkpoint is None:
            return self.everything
        touched = named_requests(self.commits).union(self.checkpoint.head.unsettled)
        return _apply_deletes(self._checkpointed(touched) + self._recent)

    @property
    def _recent(self) -> list[pa.Table]:
        return [item.entries for item in self.commits]

    def _checkpointed(self, request_ids: set[str]) -> list[pa.Table]:
        return self.checkpoint.entries_of(request_ids) if self.checkpoint else []
