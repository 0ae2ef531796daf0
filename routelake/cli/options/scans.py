"""What `coactivation` and `compare` share."""

from typing import Annotated, Any

import typer

from routelake.cli.options.filters import parse_labels, step_range
from routelake.cli.options.ray import joined
from routelake.cli.output.interrupts import interruptible
from routelake.cli.output.query_results import Format, answer, check_output, one_line_errors
from routelake.lake.run import Run
from routelake.query.connection import connect_snapshots
from routelake.query.scans import Scan

Layer = Annotated[int | None, typer.Option(help="This layer alone.")]
Labels = Annotated[list[str] | None, typer.Option("--label", help="Only this NAME=VALUE. May be repeated.")]
Phase = Annotated[str | None, typer.Option(help="Only prompt or response tokens.")]
OutputFormat = Annotated[Format, typer.Option("--format", help="How to write the result.")]


def macro_filters(layer: int | None, steps: str | None, phase: str | None, labels: list[str] | None) -> dict[str, Any]:
    filters: dict[str, Any] = {"layer": layer, "phase": phase, "labels": parse_labels(labels) or None}
    if (chosen := step_range(steps)) is not None:
        filters |= {"first_step": chosen.start, "last_step": chosen.stop - 1}
    return filters


def print_scan(scan: Scan, runs: list[Run], address: str | None, output_format: Format) -> None:
    check_output(output_format)
    scan, snapshots = scan.over(runs)
    with one_line_errors(), connect_snapshots(snapshots) as connection, interruptible(connection):
        if address is None:
            result = scan.finish(connection, scan.count(connection))
        else:
            with joined(address):
                from routelake.cluster.scans import spread_scan

                result = spread_scan(scan, runs)
        connection.register("result", result)
        answer(connection, "FROM result", output_format)
