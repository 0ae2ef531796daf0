"""The reading half of the commit protocol: which commits exist, and which of their entries are live."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake import commit, keys
from routelake.lake.commit import Commit, Kind
from routelake.lake.store import Store
from routelake.lake.threads import parallel_map


def of_kind(entries: pa.Table, kind: Kind) -> pa.Table:
    return entries.filter(pc.equal(entries["kind"], kind.value))


class _Index:
    """Request id to (commit number, row). It only grows, so a run's successive states share one."""

    def __init__(self) -> None:
        self._rows: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._indexed = 0
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Index, ()

    def find(self, commits: Sequence[Commit], request_ids: Iterable[str]) -> dict[int, list[int]]:
        """The rows of these requests, by commit number."""
        if self._pid != os.getpid():  # the parent may have been half-way through an update
            _Index.__init__(self)
        found = defaultdict(list)
        with self._lock:
            for number in range(self._indexed, len(commits)):
                for row, request_id in enumerate(commits[number].entries["request_id"].to_pylist()):
                    self._rows[request_id].append((number, row))
                self._indexed = number + 1
            for request_id in set(request_ids):
                for number, row in self._rows.get(request_id, ()):
                    if number < len(commits):
                        found[number].append(row)
        return found


class CatalogState:
    """A run's commits as seen at one moment. It never changes."""

    def __init__(self, earlier: "CatalogState | None" = None, new: Sequence[Commit] = ()) -> None:
        self.commits: tuple[Commit, ...] = (*earlier.commits, *new) if earlier else tuple(new)
        self.next_sequence: dict[str, int] = dict(earlier.next_sequence) if earlier else {}
        self.sealed: set[str] = set(earlier.sealed) if earlier else set()
        self.finished: bool = earlier.finished if earlier else False
        self._deleted: dict[tuple[str, int], list[int]] = dict(earlier._deleted) if earlier else {}
        self._index: _Index = earlier._index if earlier else _Index()
        for item in new:
            self.next_sequence[item.writer] = item.sequence + 1
            self.finished |= Kind.FINISH in item.kinds
            if Kind.SEAL in item.kinds:
                self.sealed.add(item.writer)
            if Kind.DELETE in item.kinds:
                self._note_deletes(of_kind(item.entries, Kind.DELETE))

    def _note_deletes(self, deletes: pa.Table) -> None:
        indexes = defaultdict(list)
        for writer, sequence, index in zip(*deletes.select(commit.TARGET_COLUMNS).to_pydict().values(), strict=True):
            indexes[writer, sequence].append(index)
        for target, new in indexes.items():
            self._deleted[target] = self._deleted.get(target, []) + new

    def entries_of(self, request_ids: Iterable[str]) -> pa.Table:
        """The live entries of these requests."""
        tables = []
        for number, rows in self._index.find(self.commits, request_ids).items():
            item = self.commits[number]
            if deleted := self._deleted.get((item.writer, item.sequence)):
                rows = np.setdiff1d(rows, deleted).tolist()
            if rows:
                tables.append(item.entries.slice(rows[0], 1) if len(rows) == 1 else item.entries.take(rows))
        return _concatenate(tables)

    @cached_property
    def live(self) -> pa.Table:
        return self._select(deleted=False)

    @cached_property
    def deleted(self) -> pa.Table:
        return self._select(deleted=True)

    def _select(self, deleted: bool) -> pa.Table:
        tables = []
        for item in self.commits:
            if indexes := self._deleted.get((item.writer, item.sequence)):
                tables.append(item.entries.filter(np.isin(np.arange(len(item.entries)), indexes) == deleted))
            elif not deleted:
                tables.append(item.entries)
        return _concatenate(tables)


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).combine_chunks() if tables else commit.EMPTY


class Catalog:
    """Follows a run's commits. A look costs one listing of the writers, and one for each that is not sealed."""

    def __init__(self, store: Store, run: str) -> None:
        self._store = store
        self._run = run
        self._state = CatalogState()
        self._locks: dict[int, threading.Lock] = {}  # by process id: one may have been held at a fork

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self._store, self._run)

    def refresh(self) -> CatalogState:
        """A state that holds every commit made before this call."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            was_finished = self._state.finished
            self._load_new()
            if self._state.finished and not was_finished:
                self._load_new()  # a writer may have been listed just before the last commits that preceded `finish`
            return self._state

    def _load_new(self) -> None:
        expected = dict(self._state.next_sequence)
        wanted = []
        for writer, sequence in filter(None, map(keys.parse_commit, self._list_new())):
            # Commits are put in order, so a listing that skips one raced with it, or the file was lost: read it too.
            first = expected.get(writer, 0)
            wanted += [(writer, number) for number in range(first, sequence + 1)]
            expected[writer] = max(first, sequence + 1)
        if wanted:
            self._state = CatalogState(self._state, parallel_map(self._read, wanted))

    def _list_new(self) -> list[str]:
        state, folder = self._state, keys.commits(self._run)
        if not state.commits:
            return self._store.list_keys(folder)

        def list_writer(writer: str) -> list[str]:
            seen = state.next_sequence.get(writer, 0)
            after = keys.commit(self._run, writer, seen - 1) if seen else ""
            return self._store.list_keys(keys.commits(self._run, writer), after)

        writers = [name for name in self._store.list_folders(folder) if keys.is_writer(name)]
        listings = parallel_map(list_writer, [writer for writer in writers if writer not in state.sealed])
        return [key for listing in listings for key in listing]

    def _read(self, commit_id: tuple[str, int]) -> Commit:
        key = keys.commit(self._run, *commit_id)
        return commit.decode(*commit_id, self._store.get(key), self._store.locate(key))
