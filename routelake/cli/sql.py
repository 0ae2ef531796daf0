"""`routelake sql`."""

import io
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from routelake.cli import results
from routelake.cli.arguments import LakeUrl
from routelake.cli.terminal import note
from routelake.lake.errors import InputError
from routelake.query import connect

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    PARQUET = "parquet"


def sql(
    lake: LakeUrl,
    query: Annotated[str | None, typer.Argument(help="DuckDB SQL. Without it, standard input is read.")] = None,
    output_format: Annotated[Format, typer.Option("--format", help="How to write the result.")] = Format.TABLE,
) -> None:
    """Run SQL over a lake's views: runs, requests, segments, tokens, routing, expert_load, layer_balance."""
    if query is None and not sys.stdin.isatty():
        query = sys.stdin.read().lstrip("\ufeff")
    if not query or not query.strip():
        raise InputError(f'give a query, such as: routelake sql {lake} "FROM runs"')
    if output_format is Format.PARQUET and sys.stdout.isatty():
        raise InputError("Parquet is binary: redirect it to a file, as in > result.parquet")
    with open_lake(lake) as connection:
        run_query(connection, query, output_format)


def open_lake(lake: str) -> "DuckDBPyConnection":
    connection = connect(lake)
    if not connection.sql("FROM internal.runs LIMIT 1").fetchall():
        note(f"There are no runs in {lake}.")
    return connection


def run_query(connection: "DuckDBPyConnection", query: str, output_format: Format) -> None:
    import duckdb

    try:
        result = connection.sql(query)
        if result is None:  # a statement without a result
            return
        if output_format is Format.TABLE:
            results.show_table(result)
        elif output_format is Format.PARQUET:
            results.write_parquet(result, sys.stdout.buffer)
        else:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", newline="")
            (results.write_csv if output_format is Format.CSV else results.write_json)(result, sys.stdout)
    except duckdb.Error as error:
        # DuckDB's first paragraph names the cause. A pointer into the query, or a traceback, follows it.
        raise InputError(" ".join(str(error).split("\n\n")[0].split())) from error
