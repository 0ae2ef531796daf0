"""The reading half of the commit protocol: which commits exist, and which of their entries are live."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import FormatError, NotFoundError
from routelake.lake.catalog.checkpoint_reader import Checkpoint
from routelake.lake.format import commit, keys
from routelake.lake.format.checkpoint import Cursor, Head
from routelake.lake.format.commit import Commit, Kind, of_kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import MAX_THREADS, PerProcess, cached_property, new_lock, parallel_map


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


class Catalog:
    """Follows a run's commits. A look costs one listing; with unsealed writers, one more and one for each of them."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._keys = manifest.keys
        self._state = CatalogState()
        self._lock = PerProcess(new_lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self._store, self._manifest)

    def refresh(self) -> CatalogState:
        """A state that holds every commit made before this call."""
        with self._lock():
            was_finished = self._state.finished
            self._catch_up()
            if self._state.finished and not was_finished:
                self._catch_up()  # a writer may have been listed just before the last commits that preceded `finish`
            return self._state

    def read_checkpoint(self, number: int) -> Checkpoint:
        key = self._keys.checkpoint(number)
        return Checkpoint(self._store, number, Head.decode(self._store.get(key), self._store.locate(key)))

    def _catch_up(self) -> None:
        # gc removes only what a checkpoint covers. So if the newest checkpoint is still the same after we have read
        # the commits, none was removed under us, and a file that was missing is lost.
        number, writers = self._list_run()
        while True:
            state, failure = self._state, None
            try:
                if number > state.checkpoint_number:
                    state = CatalogState(self.read_checkpoint(number))
                unsealed = [writer for writer in writers if not state.cursor(writer).sealed]
                if not unsealed:
                    break
                state = state.after(self._read_commits(self._new_commits(state, unsealed)))
            except MissingObjectError as error:
                failure = error
            before, (number, writers) = number, self._list_run()
            if number == before:
                if failure:
                    raise failure
                break
        if not number and not self._state.cursors:
            self._check_no_head_is_lost(writers)
        self._state = state

    def _check_no_head_is_lost(self, writers: list[str]) -> None:
        """gc removes the first writers' commits only under a checkpoint. Without it they would look uncommitted."""
        if min(map(keys.generation, writers), default=1) > 1:
            names = self._store.list_names(self._keys.area("checkpoints"), self._keys.uid)
            number = max(filter(None, map(keys.parse_checkpoints_file, names)), default=0)
            if number and not self._list_run()[0]:
                raise FormatError(f"{self._store.locate(self._keys.checkpoint(number))} is missing")

    def _list_run(self) -> tuple[int, list[str]]:
        """The newest checkpoint's number, and the writers."""
        names = self._store.list_names(self._keys.area("commits"), self._keys.uid)
        if self._keys.tombstone_name in names:
            raise NotFoundError(f"run {self._manifest.name!r} was deleted")
        number = max(filter(None, map(keys.parse_checkpoint, names)), default=0)
        return number, [name for name in names if keys.is_writer(name)]

    def _new_commits(self, state: CatalogState, writers: list[str]) -> list[tuple[str, int]]:
        folder = self._keys.area("commits")

        def list_writer(writer: str) -> list[str]:
            seen = state.cursor(writer).next_sequence
            return self._store.list_keys(f"{folder}{writer}/", self._keys.commit(writer, seen - 1) if seen else "")

        if not state.cursors and len(writers) > MAX_THREADS:
            found = self._store.list_keys(folder)
        else:
            found = [key for listing in parallel_map(list_writer, writers) for key in listing]
        last = dict(filter(None, map(keys.parse_commit, found)))
        # Commits are put in order, so a listing that skips one raced with it, or the file is lost: read it too.
        return [
            (writer, sequence)
            for writer in writers
            for sequence in range(state.cursor(writer).next_sequence, last.get(writer, -1) + 1)
        ]

    def _read_commits(self, commit_ids: list[tuple[str, int]]) -> list[Commit]:
        """Decoded on this thread. That is no slower, and many threads' entries would pin memory in each one's heap."""
        wanted = [self._keys.commit(*commit_id) for commit_id in commit_ids]
        files = zip(commit_ids, parallel_map(self._store.get, wanted), wanted, strict=True)
        return [commit.decode(*commit_id, data, self._store.locate(key)) for commit_id, data, key in files]
