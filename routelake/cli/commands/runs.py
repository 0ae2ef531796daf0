"""`routelake runs`."""

from typing import Annotated

import typer

from routelake.cli.options.lake import LakeUrl
from routelake.cli.output.query_results import one_line_errors, open_lake
from routelake.cli.output.terminal import print_table
from routelake.lake.internal import snapshot_of
from routelake.lake.lake import Lake
from routelake.query.connection import connect_snapshots

_QUERY = "SELECT run, model, num_layers AS layers, num_experts AS experts, top_k, requests, tokens, finished FROM runs"


def runs(lake: LakeUrl, run: Annotated[str | None, typer.Option(help="Show this run alone.")] = None) -> None:
    """List a lake's runs."""
    with (
        one_line_errors(),
        open_lake(lake) if run is None else connect_snapshots([snapshot_of(Lake(lake).run(run))]) as connection,
    ):
        result = connection.sql(_QUERY)
        if rows := result.fetchall():
            print_table(result.columns, rows)
