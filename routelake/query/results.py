"""Writing a query's result as CSV, JSON or Parquet."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from routelake.errors import InputError
from routelake.query.bridge import PROTOCOL

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
# What DuckDB puts before a message of ours: the frames of an error in the bridge, or the kind of a macro's error.
_PREAMBLE = re.compile(r"Traceback \(most recent call last\):\n(?:  .*\n)*[\w.]+: |^Invalid Input Error: ")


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
        raise InputError(cause(error)) from error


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


def cause(error: Exception) -> str:
    """One line. DuckDB knows a lake's files only by the bridge's names, which would lead a user nowhere."""
    line = " ".join(message(error).split("\n\n")[0].split())
    return f"{line}; routelake verify names the files that are damaged" if f"{PROTOCOL}://" in line else line
