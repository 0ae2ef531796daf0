"""`routelake runs`."""

from typing import Annotated

import typer

from routelake.cli.options.lake import LakeUrl
from routelake.cli.output.query_results import one_line_errors, open_lake
from routelake.cli.output.terminal import print_table
from routelake.lake.lake import Lake

_QUERY = """
SELECT run, model, num_layers AS layers, num_experts AS experts, top_k, requests, tokens, finished
FROM runs WHERE run = coalesce($run, run)
"""


def runs(lake: LakeUrl, run: Annotated[str | None, typer.Option(help="Show this run alone.")] = None) -> None:
    """List a lake's runs."""
    if run is not None:
        Lake(lake).run(run)
    with one_line_errors(), open_lake(lake) as connection:
        result = connection.sql(_QUERY, params={"run": run})
        if rows := result.fetchall():
            print_table(result.columns, rows)
