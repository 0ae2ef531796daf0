"""Running a query for the terminal, and writing its result."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Any

from routelake.cli.output.interrupts import interruptible
from routelake.cli.output.terminal import note, print_table, visible
from routelake.errors import InputError
from routelake.lake.internal import read_runs, snapshot_of
from routelake.lake.lake import Lake
from routelake.query import results
from routelake.query.connection import connect_runs

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_TABLE_ROWS = 1000
_WITH_RESULT = ("SELECT", "EXPLAIN", "PRAGMA", "CALL", "EXECUTE", "MULTI")  # a PIVOT is the last
_NOT_UTF8 = re.compile("[\ud800-\udfff]")  # what Python makes of bytes that it cannot decode


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    PARQUET = "parquet"


def check_output(output_format: Format) -> None:
    if output_format is Format.PARQUET and sys.stdout.isatty():
        raise InputError("Parquet is binary: redirect it to a file, as in > result.parquet")


def open_lake(lake: str, attempt: int | None = None, abandoned: bool = False) -> "DuckDBPyConnection":
    runs = read_runs(Lake(lake), snapshot_of)
    if not runs.found and not runs.unreadable:
        note(f"There are no runs in {lake}.")
    return connect_runs(runs, warn, attempt, abandoned)


def warn(message: str) -> None:
    note(f"routelake: warning: {message}")


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        with results.our_errors():
            yield
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB passes on Ctrl-C
            raise KeyboardInterrupt from error
        raise


def answer(connection: "DuckDBPyConnection", query: str, output_format: Format, each: bool = False) -> None:
    """Run the statements, and write the result of the last one, or of `each`."""
    if _NOT_UTF8.search(query):
        raise InputError("the query is not UTF-8 text")
    with one_line_errors(), interruptible(connection):
        statements = connection.extract_statements(query)
        for statement in statements:
            if statement.type.name in _WITH_RESULT and (each or statement is statements[-1]):
                _write(connection, statement.query, output_format)
            else:
                connection.execute(statement).fetchall()


def _write(connection: "DuckDBPyConnection", query: str, output_format: Format) -> None:
    if output_format is Format.PARQUET:
        results.write_parquet(connection.sql(query), sys.stdout.buffer)
        return
    executed = connection.execute(query)
    columns, rows = results.columns_of(executed), results.rows_of(executed)
    if output_format is Format.TABLE:
        _show_table(columns, list(islice(rows, MAX_TABLE_ROWS + 1)))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    (results.write_csv if output_format is Format.CSV else results.write_json)(columns, rows, sys.stdout)


def _show_table(columns: list[str], rows: list[tuple[Any, ...]]) -> None:
    if columns == ["explain_key", "explain_value"]:  # a plan is a drawing
        print(*(visible(line) for _, plan in rows for line in plan.splitlines()), sep="\n")
        return
    print_table(columns, rows[:MAX_TABLE_ROWS])
    if len(rows) > MAX_TABLE_ROWS:
        note(f"These are the first {MAX_TABLE_ROWS} rows; the formats csv, json and parquet give them all.")
