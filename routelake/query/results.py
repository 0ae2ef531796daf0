"""Writing a query's result as CSV, JSON or Parquet."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from routelake.errors import FormatError, InputError, NotFoundError, RouteLakeError, StorageError
from routelake.lake.store import MissingObjectError
from routelake.query.unreadable import OutdatedError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_AS_THEY_ARE = {int, str, bool, type(None)}  # in JSON
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
# What DuckDB puts before a message of ours: the frames of an error in the bridge, or the kind of a macro's error.
_PREAMBLE = re.compile(r"Traceback \(most recent call last\):\n(?:  .*\n)*[\w.]+: |^Invalid Input Error: ")
_KINDS = {kind.__name__: kind for kind in (FormatError, MissingObjectError, NotFoundError, OutdatedError, StorageError)}
_KIND = re.compile(rf"(?:^|: |\.)({'|'.join(_KINDS)}): (.*)", re.MULTILINE)


def write_csv(columns: Sequence[str], rows: Iterable[Sequence[object]], file: IO[str]) -> None:
    writer = csv.writer(file)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, row) for row in rows)


def write_json(columns: Sequence[str], rows: Iterable[Sequence[object]], file: IO[str]) -> None:
    """One array, with an object on each line. A repeated column name gets a suffix."""
    names: list[str] = []
    for name in columns:
        while name in names:
            name += "_1"
        names.append(name)
    file.write("[")
    for number, row in enumerate(rows):
        file.write((",\n" if number else "\n") + to_json(dict(zip(names, row, strict=True))))
    file.write("\n]\n")


def write_parquet(result: "DuckDBPyRelation", file: IO[bytes]) -> None:
    batches = result.project("*").to_arrow_reader(1 << 17)  # the projection makes repeated column names distinct
    try:
        writer = pq.ParquetWriter(file, batches.schema, compression="zstd")
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"a column's type cannot be written as Parquet, so cast it to VARCHAR ({error})") from error
    with writer:
        for batch in _fetched(batches):
            writer.write_batch(batch)


def _fetched(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from batches
    except (OSError, pa.ArrowException) as error:  # how Arrow passes on DuckDB's errors
        raise as_ours(error) from error


def columns_of(executed: "DuckDBPyConnection") -> list[str]:
    return [name for name, *_ in executed.description]


def rows_of(executed: "DuckDBPyConnection") -> Iterator[tuple[Any, ...]]:
    try:
        while rows := executed.fetchmany(2048):
            yield from rows
    except OverflowError as error:
        raise InputError(f"a value of the result is out of Python's range, so cast it to VARCHAR ({error})") from error


def _csv_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str):
        return "'" + value if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
    return to_json(value) if isinstance(value, dict | list | tuple) else value


def to_json(value: object) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _plain(value: object) -> object:
    if type(value) in _AS_THEY_ARE or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value.isoformat() if isinstance(value, date) else value


def message(error: Exception) -> str:
    """DuckDB's message without Python's frames. A pointer into the query may follow its first paragraph."""
    return _PREAMBLE.sub("", str(error).split("\n\nAt:")[0])


@contextmanager
def our_errors() -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        raise as_ours(error) from error


def as_ours(error: Exception) -> RouteLakeError:
    """An error of DuckDB's in one line: as the lake raised it, or else as a mistake in the query."""
    first = str(error).split("\n\n")[0]
    if found := _KIND.search(first):
        return _KINDS[found[1]](found[2])
    return InputError(" ".join(_PREAMBLE.sub("", first).split()))
