"""A commit file: the entries that one put makes visible. An entry's id is (writer, sequence, index)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from routelake.errors import FormatError
from routelake.lake.format import parquet
from routelake.lake.format.versions import NEWEST, FormatVersion


class Kind(StrEnum):
    SEGMENT = "segment"
    ANNOTATION = "annotation"
    METRIC = "metric"  # named numbers of a step, in the column `annotations`
    DELETE = "delete"  # hides the segment, annotation or metric that it targets
    INHERIT = "inherit"  # a child keeps the segment of its parent that this targets, deleted or not
    HOLD = "hold"  # this writer may still refer to the token files of its commits from `target_sequence` on
    FINISH = "finish"  # the run is finished
    SEAL = "seal"  # this writer commits nothing more
    FENCE = "fence"  # the same, said by gc; a writer that finds this in its way goes on under a new id


ID_COLUMNS = ["writer", "sequence", "index"]
TARGET_COLUMNS = [f"target_{name}" for name in ID_COLUMNS]

# Orders the annotations of one name. Version 1 has no column of that name, and keeps it in one that they do not use.
REVISION = "target_sequence"

NO_REQUEST = ""  # a metric's request id. No request has it, so the metrics are found as one request's entries are.

SCHEMA = NEWEST.entry  # of entries in memory
EMPTY = pa.Table.from_arrays([pa.nulls(0, field.type) for field in SCHEMA], schema=SCHEMA)  # empty_table loads pandas


@dataclass(frozen=True)
class Commit:
    writer: str
    sequence: int
    entries: pa.Table
    kinds: frozenset[str]


def of_kind(entries: pa.Table, kind: Kind) -> pa.Table:
    chosen = pc.equal(entries["kind"], pa.scalar(kind.value, pa.string()))
    count = pc.sum(chosen).as_py()
    return entries if count == len(entries) else entries.filter(chosen) if count else EMPTY


def among(entries: pa.Table, name: str, texts: Collection[str] | pa.Array) -> NDArray[np.bool_]:
    """Which entries have one of these texts in a column."""
    wanted = texts if isinstance(texts, pa.Array) else pa.array(list(texts), pa.string())
    return np.asarray(pc.is_in(entries[name], wanted).to_numpy(), bool)


def with_column(entries: pa.Table, name: str, values: pa.Array) -> pa.Table:
    field = SCHEMA.field(name)
    return entries.set_column(entries.schema.get_field_index(name), field, values.cast(field.type))


def encode(writer: str, sequence: int, entries: Sequence[Mapping[str, Any]], version: FormatVersion = NEWEST) -> bytes:
    """Each entry gives its kind and that kind's columns."""
    size, schema = len(entries), version.entry
    used: set[str] = set().union(*entries)
    columns: dict[str, Any] = {name: [entry.get(name) for entry in entries] for name in used}
    for entry in entries:
        version.check(entry)
    columns |= {"writer": [writer] * size, "sequence": np.full(size, sequence), "index": np.arange(size, dtype="i4")}
    arrays = [
        pa.array(columns[field.name], field.type) if field.name in columns else pa.nulls(size, field.type)
        for field in schema
    ]
    table = pa.table(arrays, schema=schema)
    return parquet.encode(schema, [table], use_dictionary=False, write_statistics=False)


def upgrade_notice(writer: str) -> bytes:
    """A commit of a kind that no reader knows. One that comes upon it tells its user to upgrade routelake."""
    return encode(writer, 0, [{"kind": "format version 2"}])


def decode(writer: str, sequence: int, data: bytes, location: str) -> Commit:
    return of_entries(writer, sequence, parquet.decode(data, SCHEMA, location), location)


def of_entries(writer: str, sequence: int, entries: pa.Table, location: str) -> Commit:
    """The second half of `decode`."""
    kinds = frozenset(entries["kind"].unique().to_pylist())
    if not len(entries) or not np.array_equal(parquet.filled(entries["index"], -1), np.arange(len(entries))):
        raise FormatError(f"{location} is damaged: entries are missing")
    if unknown := kinds - NEWEST.kinds:
        raise FormatError(f"{location} holds entries of an unknown kind, {unknown}: upgrade routelake")
    return Commit(writer, sequence, entries, kinds)
