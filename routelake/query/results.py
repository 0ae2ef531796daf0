"""Writing a query's result as CSV, JSON or Parquet."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import IO, TYPE_CHECKING, Any

import pyarrow.parquet as pq

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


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
    with pq.ParquetWriter(file, batches.schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)


def columns_of(executed: "DuckDBPyConnection") -> list[str]:
    return [name for name, *_ in executed.description]


def rows_of(executed: "DuckDBPyConnection") -> Iterator[tuple[Any, ...]]:
    while rows := executed.fetchmany(2048):
        yield from rows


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


def cause(error: Exception) -> str:
    """DuckDB's first paragraph names the cause. A pointer into the query, or a traceback, follows it."""
    return " ".join(str(error).split("\n\n")[0].split())
