"""`routelake runs`."""

from typing import Annotated

import typer

from routelake.cli.options.lake import LakeUrl
from routelake.cli.output.query_results import one_line_errors, open_lake
from routelake.cli.output.terminal import print_table
from routelake.lake.internal import manifest_of, read_runs, read_upkeep_status, snapshot_of, store_of, stored_bytes
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.query.connection import connect_snapshots

_QUERY = "SELECT run, model, num_layers AS layers, num_experts AS experts, top_k, requests, tokens, finished FROM runs"
_UPKEEP_COLUMNS = ["bytes", "attempt", "retention", "last_upkeep"]


def runs(lake: LakeUrl, run: Annotated[str | None, typer.Option(help="Show this run alone.")] = None) -> None:
    """List a lake's runs, with the space that each takes, its retention, and when upkeep last succeeded."""
    opened = Lake(lake)
    with (
        one_line_errors(),
        open_lake(lake) if run is None else connect_snapshots([snapshot_of(opened.run(run))]) as connection,
    ):
        result = connection.sql(_QUERY)
        if rows := result.fetchall():
            more = read_runs(opened, _upkeep_of).found if run is None else {run: _upkeep_of(opened.run(run))}
            unknown = (None,) * len(_UPKEEP_COLUMNS)
            print_table([*result.columns, *_UPKEEP_COLUMNS], [(*row, *more.get(row[0], unknown)) for row in rows])


def _upkeep_of(run: Run) -> tuple[object, ...]:
    store, manifest = store_of(run), manifest_of(run)
    status = read_upkeep_status(store, manifest)
    last = status.succeeded_at.isoformat(" ", "seconds") if status and status.succeeded_at else "never"
    failing = " (failing)" if status and status.error else ""
    return stored_bytes(store, manifest), run.attempt, str(status.retention) if status else "all", last + failing
