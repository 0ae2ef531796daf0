"""Writing a query's result as a table, CSV, JSON or Parquet."""

import csv
import json
import math
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from typing import IO, TYPE_CHECKING, Any

import pyarrow.parquet as pq

from routelake.cli.terminal import note, print_table

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

MAX_TABLE_ROWS = 1000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def show_table(result: "DuckDBPyRelation") -> None:
    rows = result.limit(MAX_TABLE_ROWS + 1).fetchall()
    print_table(result.columns, rows[:MAX_TABLE_ROWS])
    if len(rows) > MAX_TABLE_ROWS:
        note(f"These are the first {MAX_TABLE_ROWS} rows; --format csv, json or parquet gives them all.")


def write_csv(result: "DuckDBPyRelation", file: IO[str]) -> None:
    writer = csv.writer(file)
    writer.writerow(map(_csv_cell, result.columns))
    writer.writerows(map(_csv_cell, row) for row in _rows(result))


def write_json(result: "DuckDBPyRelation", file: IO[str]) -> None:
    """One array, with an object on each line."""
    result = result.project("*")  # makes repeated column names distinct
    names, separator = result.columns, "\n"
    file.write("[")
    for row in _rows(result):
        file.write(separator + _json(dict(zip(names, row, strict=True))))
        separator = ",\n"
    file.write("\n]\n")


def write_parquet(result: "DuckDBPyRelation", file: IO[bytes]) -> None:
    batches = result.project("*").to_arrow_reader(1 << 17)
    with pq.ParquetWriter(file, batches.schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)


def _rows(result: "DuckDBPyRelation") -> Iterator[tuple[Any, ...]]:
    while rows := result.fetchmany(10_000):
        yield from rows


def _csv_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str):
        return "'" + value if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
    return _json(value) if isinstance(value, dict | list | tuple) else value


def _json(value: object) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value.isoformat() if isinstance(value, date) else value
