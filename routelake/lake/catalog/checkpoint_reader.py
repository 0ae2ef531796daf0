"""Reading a checkpoint's entries: all of them, or only the files that hold some requests."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import FormatError
from routelake.lake.catalog.parquet_files import ParquetFiles
from routelake.lake.catalog.sorted_parts import merged, newest_only
from routelake.lake.catalog.unfinished import is_unfinished
from routelake.lake.format import commit, id_index, parquet
from routelake.lake.format.checkpoint import GONE, PART_SCHEMA, EntriesFile, Head, Part
from routelake.lake.format.commit import NO_REQUEST
from routelake.lake.format.keys import RunKeys
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import MAX_THREADS, cached_property, parallel_map

_CACHED_FILES = 64
_CACHED_ROW_GROUPS = 64


class Checkpoint:
    """`known` is an earlier one of the run. Most of their files are the same, and those are not read again."""

    def __init__(self, store: Store, number: int, head: Head, known: "Checkpoint | None" = None) -> None:
        self.number = number
        self.head = head
        self._store = store
        self._in_a_hurry = True
        self.read_file: Callable[[str], pa.Table] = (
            known.read_file if known else lru_cache(_CACHED_FILES)(partial(_read_file, store))
        )
        indexes = known._indexes if known else {}
        self._indexes: dict[str, id_index.Hashes] = {
            part.id_index: indexes[part.id_index] for part in head.parts if part.id_index and part.id_index in indexes
        }
        self._row_group = lru_cache(_CACHED_ROW_GROUPS)(partial(_read_row_group, ParquetFiles(store), head))

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._store, self.number, self.head)

    @property
    def files(self) -> list[str]:
        """The keys of all its own files but the head."""
        return [self.head.entries.file] if self.head.entries else [key for part in self.head.parts for key in part.keys]

    @cached_property
    def entries(self) -> pa.Table:
        if self.head.entries:
            return self._read_version_1(commit.SCHEMA)
        parts = [[file.key for file in part.files] for part in self.head.parts]
        return self._as_entries([newest_only(self._read_parts(parts)), *self.read_metrics(self.head.parts)])

    def entries_of(self, request_ids: Collection[str]) -> list[pa.Table]:
        wanted = sorted(set(request_ids) - {NO_REQUEST})
        texts = pa.array(wanted, pa.string())
        if self.head.entries:
            return self._version_1_entries_of(wanted, texts)
        found = self.read_metrics(self.head.parts) if NO_REQUEST in request_ids else []
        if wanted:
            hashes = cache(lambda: id_index.hashes_of(wanted))
            parts = [[file.key for file in self._files_with(part, wanted, hashes)] for part in self.head.parts]
            if "entries" in vars(self) and sum(map(len, parts)) > len(parts):
                return [_select(self.entries, pa.array(list(request_ids), pa.string()))]
            found.append(newest_only(self._read_parts(parts, texts)))
        return [self._as_entries(found)] if found else []

    def changed_since(self, earlier: "Checkpoint | None") -> set[str] | None:
        """The requests whose entries may differ in an earlier checkpoint of the run. None if any may."""
        before = {part.ledger for part in earlier.head.parts} if earlier else set()
        if not self.head.parts or self.head.parts[0].ledger not in before:
            return None  # the oldest part says nothing of the requests that are gone
        keys = [file.key for part in self.head.parts if part.ledger not in before for file in part.files]
        return {name for table in parallel_map(self.read_file, keys) for name in table["request_id"].to_pylist()}

    def token_files(self) -> set[str]:
        if self.head.entries:
            tables: Iterable[pa.Table] = [self._read_version_1(pa.schema([commit.SCHEMA.field("file")]))]
        else:
            tables = self.scan(self.head.parts)
        return {key for table in tables for key in table["file"].unique().drop_null().to_pylist()}

    def scan(self, parts: Sequence[Part], after: str = "", newer: pa.Table | None = None) -> Iterator[pa.Table]:
        """These parts' rows from the request `after` on, a few whole requests at a time, in bounded memory.

        `newer` are sorted rows that count as one more part. Rows are as stored: some say that a request is gone.
        """
        ahead = max(MAX_THREADS // 2 // max(len(parts), 1), 1)
        read_file = self._reader(sum(len(part.files) for part in parts))

        def read(part: Part) -> Iterator[pa.Table]:
            keys = [file.key for file in part.files if file.last_id > after]
            for first in range(0, len(keys), ahead):
                for table in parallel_map(read_file, keys[first : first + ahead]):
                    yield table.filter(pc.greater(table["request_id"], after)) if after else table

        return merged([*map(read, parts), iter([] if newer is None else [newer])])

    def read_metrics(self, parts: Sequence[Part]) -> list[pa.Table]:
        return parallel_map(self.read_file, filter(None, (part.metrics for part in parts)))

    def for_compaction(self, unsettled: Collection[str]) -> "Checkpoint":
        """The same, as if only these were unsettled. Its lookups spend a round trip where that saves reading."""
        other = Checkpoint(self._store, self.number, replace(self.head, unsettled=list(unsettled)), self)
        other._indexes, other._in_a_hurry = self._indexes, False
        return other

    def _files_with(self, part: Part, wanted: list[str], hashes: Callable[[], id_index.Hashes]) -> list[EntriesFile]:
        def within(ids: list[str]) -> list[EntriesFile]:
            return [file for file in part.files if bisect_left(ids, file.first_id) < bisect_right(ids, file.last_id)]

        files = within(wanted)
        if not files or not part.id_index:
            return files
        is_cheaper = id_index.BYTES_PER_ID * part.entries < 4 * sum(file.size for file in files)  # it needs no decoding
        if part.id_index not in self._indexes and is_cheaper and (len(files) > MAX_THREADS or not self._in_a_hurry):
            with suppress(FormatError, MissingObjectError):  # the files themselves say the same
                self._indexes[part.id_index] = id_index.decode(self._store.get(part.id_index), part.id_index)
        if part.id_index not in self._indexes:
            return files
        return within([wanted[at] for at in np.flatnonzero(id_index.contains(self._indexes[part.id_index], hashes()))])

    def _reader(self, num_files: int) -> Callable[[str], pa.Table]:
        """Files that pass by once, and are many, would fill the cache for nothing."""
        return self.read_file if num_files <= _CACHED_FILES // 8 else partial(_read_file, self._store)

    def _read_parts(self, parts: list[list[str]], wanted: pa.Array | None = None) -> list[list[pa.Table]]:
        """All files side by side, so that it takes one round trip."""
        read_file = self.read_file if self._in_a_hurry else self._reader(sum(map(len, parts)))

        def read(key: str) -> pa.Table:
            return _read_file(self._store, key) if wanted is None else _select(read_file(key), wanted)

        tables = iter(parallel_map(read, [key for keys in parts for key in keys]))
        return [[next(tables) for _ in keys] for keys in parts]

    def _as_entries(self, stored: list[pa.Table]) -> pa.Table:
        rows = pa.concat_tables(stored)
        if (is_gone := commit.among(rows, "kind", [GONE])).any():
            rows = rows.filter(~is_gone)
        rollups = self.head.rollups
        places = np.searchsorted([rollup.number for rollup in rollups], parquet.filled(rows["rollup"], 2**63 - 1))
        keys = pa.array([*(rollup.key for rollup in rollups), None], pa.string())
        return commit.with_column(rows.drop_columns("rollup"), "rollup_file", keys.take(places))

    def _read_version_1(self, columns: pa.Schema) -> pa.Table:
        file = self.head.entries
        assert file
        return parquet.decode(ParquetFiles(self._store).whole(file), columns, self._store.locate(file.file))

    def _version_1_entries_of(self, wanted: list[str], texts: pa.Array) -> list[pa.Table]:
        groups = enumerate(zip(self.head.first_ids, self.head.last_ids, strict=True))
        numbers = [
            number for number, (first, last) in groups if bisect_left(wanted, first) < bisect_right(wanted, last)
        ]
        if len(numbers) > 1 and "entries" in vars(self):
            return [_select(self.entries, texts)]
        return parallel_map(lambda number: _select(self._row_group(number), texts), numbers)


def _select(entries: pa.Table, request_ids: pa.Array) -> pa.Table:
    return entries.filter(pc.is_in(entries["request_id"], request_ids))


def _read_file(store: Store, key: str) -> pa.Table:
    return parquet.decode(store.get(key), PART_SCHEMA, store.locate(key))


def _read_row_group(files: ParquetFiles, head: Head, number: int) -> pa.Table:
    assert head.entries
    return files.row_group(head.entries, number, commit.SCHEMA)


def read_checkpoint(store: Store, run_keys: RunKeys, number: int, known: Checkpoint | None = None) -> Checkpoint | None:
    """None while its head is unfinished."""
    data = store.get(key := run_keys.checkpoint(number))
    if is_unfinished(store, data):
        return None
    return Checkpoint(store, number, Head.decode(data, store.locate(key)), known)
