"""A ledger: sums over segments, by token file and by cohort, from which upkeep plans without reading the entries.

Each part of a checkpoint has the ledger of what it changed, so the run's is the sum of its parts'.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from routelake.lake.format import parquet
from routelake.lake.format.commit import ID_COLUMNS

MINUTE = 60_000_000  # times are in microseconds here


class Mark(IntEnum):
    """What has happened to a token file. The highest counts."""

    EXPIRED_ROWS = 1
    STALE_ROWS = 2  # deleted or hidden ones
    REPLACED = 3


# How each column adds up. `added` is never taken back, so it shows that a part may hold such segments.
_FILE_COLUMNS = {
    "file_size": "max",
    "extent": "max",  # the file has this many rows at least
    "step": "min",
    "written": "sum",  # `rows`, as it would be if no segment had gone
    "rows": "sum",  # a row that several segments share counts for each
    "segments": "sum",
    "added": "sum",
    "mark": "max",
}
# A cohort is the requests whose last segment of one attempt agrees in these. No step is -1.
COHORT = ["attempt", "step", "minute", "final"]
_COHORT_COLUMNS = {"first_at": "min", "last_at": "max", "rows": "sum", "requests": "sum", "added": "sum"}

_FILES = pa.schema({"file": pa.string()} | dict.fromkeys(_FILE_COLUMNS, pa.int64()))
_COHORTS = pa.schema(dict.fromkeys([*COHORT, *_COHORT_COLUMNS], pa.int64()))
_SCHEMA = pa.schema({"files": parquet.list_of(pa.struct(_FILES)), "cohorts": parquet.list_of(pa.struct(_COHORTS))})
_LAST_FIRST = [
    *((name, "ascending") for name in ("request_id", "attempt")),
    *((name, "descending") for name in ("stop", "final")),
    *((name, "ascending") for name in ("policy_version", *ID_COLUMNS)),
]


def _table(schema: pa.Schema, size: int = 0, **columns: Any) -> pa.Table:
    arrays = [columns[field.name] if field.name in columns else pa.nulls(size, field.type) for field in schema]
    return pa.table(arrays, schema=schema)


def _summed(tables: Iterable[pa.Table], schema: pa.Schema, rules: Mapping[str, str]) -> pa.Table:
    table, by = pa.concat_tables([_table(schema), *tables]), [name for name in schema.names if name not in rules]
    if not len(table):
        return table
    zero = pc.ScalarAggregateOptions(min_count=0)
    sums = table.group_by(by, use_threads=False).aggregate(
        [(name, rule, zero if rule == "sum" else None) for name, rule in rules.items()]
    )
    return sums.select([*by, *(f"{name}_{rule}" for name, rule in rules.items())]).rename_columns(schema.names)


def numbers(table: pa.Table, name: str) -> NDArray[np.int64]:
    """A column of numbers, flags or times, with -1 for NULL."""
    return parquet.filled(table[name].cast(pa.int64()), -1)


@dataclass(frozen=True)
class Ledger:
    files: pa.Table
    cohorts: pa.Table

    @classmethod
    def total(cls, ledgers: Collection["Ledger"]) -> "Ledger":
        return cls(
            _summed((ledger.files for ledger in ledgers), _FILES, _FILE_COLUMNS),
            _summed((ledger.cohorts for ledger in ledgers), _COHORTS, _COHORT_COLUMNS),
        )

    @classmethod
    def of(cls, segments: pa.Table, sign: int = 1) -> "Ledger":
        """Of all segments of some requests, as they come or, with a sign of -1, as they go. It is not yet summed."""
        if not (size := len(segments)):
            return EMPTY
        rows = sign * (numbers(segments, "stop") - numbers(segments, "start"))
        counts = {"segments": np.full(size, sign), "added": np.full(size, max(sign, 0))}
        files = _table(_FILES, size, file=segments["file"], rows=rows, **counts)

        order = np.asarray(pc.sort_indices(segments, _LAST_FIRST))
        ids, attempts = segments["request_id"].take(order), numbers(segments, "attempt")[order]
        is_same = np.asarray(pc.equal(ids[1:], ids[:-1]).to_numpy(), bool) & (attempts[1:] == attempts[:-1])
        firsts = np.flatnonzero(np.concatenate([[True], ~is_same]))
        times, last = numbers(segments, "captured_at")[order], order[firsts]
        columns = {name: numbers(segments, name)[last] for name in ("attempt", "step", "final")}
        last_at = np.maximum.reduceat(times, firsts)
        columns |= {"minute": last_at // MINUTE, "rows": np.add.reduceat(rows[order], firsts)}
        columns |= {"requests": np.full(len(last), sign), "added": np.full(len(last), max(sign, 0))}
        if sign > 0:
            columns |= {"first_at": np.minimum.reduceat(times, firsts), "last_at": last_at}
        return cls(files, _table(_COHORTS, len(last), **columns))

    @classmethod
    def written(cls, segments: pa.Table) -> "Ledger":
        """What these segments say of their files, when they first name them."""
        rows = numbers(segments, "stop") - numbers(segments, "start")
        columns = {name: numbers(segments, name) for name in ("file_size", "step")}
        extent = numbers(segments, "segment_row") + rows
        files = _table(_FILES, len(segments), file=segments["file"], extent=extent, written=rows, **columns)
        return cls(_summed([files], _FILES, _FILE_COLUMNS), EMPTY.cohorts)

    @classmethod
    def marking(cls, files: Collection[str], mark: Mark) -> "Ledger":
        marks = np.full(len(files), mark, np.int64)
        return cls(_table(_FILES, len(files), file=pa.array(list(files), pa.string()), mark=marks), EMPTY.cohorts)

    def remaining(self) -> "Ledger":
        """Of a whole run's total: without the files and the cohorts that are no more."""
        return Ledger(
            self.files.filter(numbers(self.files, "mark") != Mark.REPLACED),
            self.cohorts.filter(numbers(self.cohorts, "requests") > 0),
        )

    def encode(self) -> bytes:
        lists = [
            pa.ListArray.from_arrays([0, len(table)], _structs(table), field.type)
            for table, field in zip((self.files, self.cohorts), _SCHEMA, strict=True)
        ]
        return parquet.encode(_SCHEMA, [pa.table(lists, schema=_SCHEMA)], use_dictionary=False, write_statistics=False)

    @classmethod
    def decode(cls, data: bytes, location: str) -> "Ledger":
        table = parquet.decode(data, _SCHEMA, location)
        return cls(*(pa.Table.from_struct_array(column.combine_chunks().flatten()) for column in table.columns))


def _structs(table: pa.Table) -> pa.StructArray:
    return pa.StructArray.from_arrays([column.combine_chunks() for column in table.columns], fields=list(table.schema))


EMPTY = Ledger(_table(_FILES), _table(_COHORTS))
