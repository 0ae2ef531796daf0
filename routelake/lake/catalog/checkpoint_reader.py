"""Reading a checkpoint's entries: all of them, or only the row groups that hold some requests."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.parquet_files import ParquetFiles
from routelake.lake.catalog.unfinished import is_unfinished
from routelake.lake.format import commit, parquet
from routelake.lake.format.checkpoint import Head
from routelake.lake.format.keys import RunKeys
from routelake.lake.store import Store
from routelake.lake.threads import cached_property, parallel_map

_CACHED_ROW_GROUPS = 64


class Checkpoint:
    def __init__(self, store: Store, number: int, head: Head) -> None:
        self.number = number
        self.head = head
        self._store = store
        self._files = ParquetFiles(store)
        self._row_group = lru_cache(_CACHED_ROW_GROUPS)(self._read_row_group)

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._store, self.number, self.head)

    @cached_property
    def entries(self) -> pa.Table:
        return self.read(commit.SCHEMA)

    def read(self, columns: pa.Schema) -> pa.Table:
        file = self.head.entries
        return parquet.decode(self._files.whole(file), columns, self._store.locate(file.file))

    def entries_of(self, request_ids: Collection[str]) -> list[pa.Table]:
        head = self.head
        numbers = {
            number
            for request_id in request_ids
            for number in range(bisect_left(head.last_ids, request_id), bisect_right(head.first_ids, request_id))
        }
        wanted = pa.array(list(request_ids), pa.string())

        def select(entries: pa.Table) -> pa.Table:
            return entries.filter(pc.is_in(entries["request_id"], wanted))

        if len(numbers) > 1 and "entries" in vars(self):
            return [select(self.entries)]
        return parallel_map(lambda number: select(self._row_group(number)), sorted(numbers))

    def _read_row_group(self, number: int) -> pa.Table:
        return self._files.row_group(self.head.entries, number, commit.SCHEMA)


def read_checkpoint(store: Store, run_keys: RunKeys, number: int) -> Checkpoint | None:
    """None while its head is unfinished."""
    data = store.get(key := run_keys.checkpoint(number))
    return None if is_unfinished(store, data) else Checkpoint(store, number, Head.decode(data, store.locate(key)))
