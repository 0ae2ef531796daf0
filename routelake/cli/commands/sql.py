"""`routelake sql`."""

import sys
from typing import Annotated

import typer

from routelake.cli.options.lake import Attempt, LakeUrl
from routelake.cli.output.query_results import Format, answer, check_output, open_lake
from routelake.cli.output.sql_shell import Shell
from routelake.errors import InputError


def sql(
    lake: LakeUrl,
    query: Annotated[
        str | None, typer.Argument(help="DuckDB SQL. Without it, a shell opens, or a pipe is read.")
    ] = None,
    output_format: Annotated[Format, typer.Option("--format", help="How to write the result.")] = Format.TABLE,
    attempt: Attempt = None,
    abandoned: Annotated[
        bool, typer.Option("--abandoned", help="Also show each earlier attempt, as a run named NAME@ATTEMPT.")
    ] = False,
) -> None:
    """Run SQL over a lake's views and macros, such as runs, requests, routing, expert_load and alerts."""
    check_output(output_format)
    if query is None and sys.stdin.isatty():
        Shell(lake, output_format, attempt, abandoned).run()
        return
    if query is None:
        query = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not query.strip():
        raise InputError('give a lake and a query, such as: routelake sql my-lake "FROM runs"')
    with open_lake(lake, attempt, abandoned) as connection:
        answer(connection, query, output_format)
