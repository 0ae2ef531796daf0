"""`routelake stats`."""

from typing import TYPE_CHECKING, Annotated

import typer

from routelake.cli.options.lake import LakeUrl
from routelake.cli.output.heatmap import print_heatmap
from routelake.cli.output.query_results import one_line_errors
from routelake.cli.output.terminal import console, note, print_table, visible
from routelake.lake.internal import snapshot_of
from routelake.lake.lake import Lake
from routelake.lake.run import Run
from routelake.query.connection import connect_snapshots

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MAX_ALERTS = 10
_SUMMARY = """
SELECT
    sum(requests), sum(tokens), sum(routed_tokens), sum(missing_tokens), count(step), min(step), max(step),
    arg_max(mean_reward, coalesce(step, -1)), max(captured_at)
FROM steps
"""
_UNBALANCED = """
SELECT
    layer, round(load_max_vio(tokens), 2) AS max_vio, round(load_cv(tokens), 2) AS cv,
    round(load_entropy(tokens), 2) AS entropy, count(*) FILTER (tokens = 0) AS dead, count(*) FILTER (ratio > 2) AS hot
FROM expert_totals($run) GROUP BY layer ORDER BY max_vio DESC, layer LIMIT 5
"""
_ALERTS = "SELECT kind, step, message FROM alerts ORDER BY kind, step DESC, layer, expert"


def stats(lake: LakeUrl, run: Annotated[str | None, typer.Option(help="Show this run alone.")] = None) -> None:
    """Print each run's summary, heatmap of expert load, and alerts."""
    runs = Lake(lake).runs() if run is None else [Lake(lake).run(run)]
    if not runs:
        note(f"There are no runs in {lake}.")
    for number, each in enumerate(runs):
        with one_line_errors(), connect_snapshots([snapshot_of(each)]) as connection:
            console().print("\n" * (number > 0) + visible(each.name), style="bold")
            _print_summary(connection, each)
            console().print()
            print_heatmap(connection, each.name)
            _print_findings(connection, each.name)


def _print_summary(connection: "DuckDBPyConnection", run: Run) -> None:
    [(requests, tokens, routed, missing, steps, first, last, reward, newest)] = connection.sql(_SUMMARY).fetchall()
    lines = {
        "model": run.model,
        "shape": run.shape,
        "requests": f"{requests or 0:,}",
        "tokens": f"{tokens or 0:,}",
        "coverage": (routed or missing) and f"{routed / (routed + missing):.2%} ({missing:,} tokens without routing)",
        "steps": steps and f"{steps:,}, from {first} to {last}",
        "reward": reward is not None and f"{reward:.4g} on average in the newest step that has any",
        "last capture": newest and newest.isoformat(" ", "seconds"),
    }
    for name, value in lines.items():
        if value:
            console().print(visible(f"{name:<13}{value}"))


def _print_findings(connection: "DuckDBPyConnection", run: str) -> None:
    unbalanced = connection.sql(_UNBALANCED, params={"run": run})
    if rows := unbalanced.fetchall():
        console().print("\nThe most unbalanced layers")
        print_table(unbalanced.columns, rows)
    alerts = connection.sql(_ALERTS).fetchall()
    console().print(f"\nAlerts: {len(alerts) or 'none'}")
    if alerts:
        print_table(["kind", "step", "message"], alerts[:_MAX_ALERTS])
    if len(alerts) > _MAX_ALERTS:
        console().print('routelake sql LAKE "FROM alerts" lists them all.')
