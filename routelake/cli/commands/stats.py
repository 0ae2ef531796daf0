"""`routelake stats`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from routelake.cli.options.every_run import raise_failures
from routelake.cli.options.lake import Attempt, LakeUrl
from routelake.cli.output.heatmap import print_heatmap
from routelake.cli.output.query_results import one_line_errors, warn
from routelake.cli.output.terminal import console, note, print_table, visible
from routelake.errors import InputError
from routelake.lake.internal import RUN_FAULTS, read_runs, snapshot_of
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
# A line for each kind and layer, so that the dead experts of one layer bury nothing else.
_ALERTS = """
SELECT
    kind, arg_max(step, value) AS step,
    arg_max(message, value) || if(count(*) > 1, format(' (and {} more)', count(*) - 1), '') AS message, count(*)
FROM alerts GROUP BY kind, if(kind = 'rising_mismatch', NULL, layer)
ORDER BY kind <> 'steps_went_back', kind = 'dead_expert', kind, count(*) DESC, min(value), min(layer)
"""


def stats(
    lake: LakeUrl, run: Annotated[str | None, typer.Option(help="Show this run alone.")] = None, attempt: Attempt = None
) -> None:
    """Print each run's summary, heatmap of expert load, and alerts."""
    if run is not None:
        _print_run(Lake(lake).run(run, attempt=attempt))
        return
    if attempt is not None:
        raise InputError("--attempt needs --run")
    runs = read_runs(Lake(lake), lambda each: each)
    if not runs.found and not runs.unreadable:
        note(f"There are no runs in {lake}.")
    unreadable, printed = dict(runs.unreadable), False
    for name, each in runs.found.items():
        try:
            _print_run(each, "\n" * printed)
            printed = True
        except RUN_FAULTS as error:
            unreadable[name] = error
    if not printed:
        raise_failures(unreadable)
    for name, fault in unreadable.items():
        warn(f"run {name!r} is left out: {fault}")


def _print_run(run: Run, gap: str = "") -> None:
    with one_line_errors(), connect_snapshots([snapshot_of(run)]) as connection:
        alerts = connection.sql(_ALERTS).fetchall()  # first, as they read all that the rest does
        console().print(gap + visible(run.name), style="bold")
        _print_summary(connection, run)
        console().print()
        print_heatmap(connection, run.name)
        _print_findings(connection, run.name, alerts)


def _print_summary(connection: "DuckDBPyConnection", run: Run) -> None:
    [(requests, tokens, routed, missing, steps, first, last, reward, newest)] = connection.sql(_SUMMARY).fetchall()
    [(attempt,)] = connection.sql("SELECT attempt FROM runs").fetchall()
    lines = {
        "model": run.model,
        "shape": run.shape,
        "attempt": attempt,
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


def _print_findings(connection: "DuckDBPyConnection", run: str, alerts: list[tuple[Any, ...]]) -> None:
    unbalanced = connection.sql(_UNBALANCED, params={"run": run})
    if rows := unbalanced.fetchall():
        console().print("\nThe most unbalanced layers")
        print_table(unbalanced.columns, rows)
    console().print(f"\nAlerts: {sum(count for *_, count in alerts) or 'none'}")
    if alerts:
        print_table(["kind", "step", "message"], [alert[:-1] for alert in alerts[:_MAX_ALERTS]])
    if sum(count for *_, count in alerts) > min(len(alerts), _MAX_ALERTS):
        console().print('routelake sql LAKE "FROM alerts" lists them all.')
