"""The scans over every token, with DuckDB in each task. Tasks return counts, which add up; the ratios come last."""

from functools import partial
from typing import Any, Literal

import pyarrow as pa

from routelake.cluster.parts import split_requests
from routelake.cluster.tasks import on_ray
from routelake.lake.internal import Snapshot
from routelake.lake.run import Run
from routelake.query.connection import connect_snapshots
from routelake.query.scans import Scan, coactivation_scan, comparison_scan


def coactivation(run: Run, **filters: Any) -> pa.Table:
    """The SQL macro `coactivation` on Ray, with the same filters."""
    return spread_scan(coactivation_scan(run.name, filters), [run])


def compare(run_a: Run, run_b: Run, per: Literal["layer", "position", "request"] = "layer", **filters: Any) -> pa.Table:
    """The SQL macros `compare_layers`, `compare_positions` and `compare_requests` on Ray."""
    return spread_scan(comparison_scan(run_a.name, run_b.name, per, filters), [run_a, run_b])


def spread_scan(scan: Scan, runs: list[Run]) -> pa.Table:
    scan, snapshots = scan.over(runs)
    first = next(iter(snapshots.values()))

    def part(request_ids: list[str]) -> dict[str, Snapshot]:
        return {name: snapshot.subset(request_ids) for name, snapshot in snapshots.items()}

    with connect_snapshots(part([])) as connection:
        counts = [scan.count(connection)]  # which also finds a bad argument before any task starts
        counts += on_ray(partial(_count, scan), [part(request_ids) for request_ids in split_requests(first)])
        return scan.finish(connection, pa.concat_tables(counts))


def _count(scan: Scan, snapshots: dict[str, Snapshot]) -> pa.Table:
    with connect_snapshots(snapshots, {"threads": 1}) as connection:  # a task is given one CPU
        return scan.count(connection)
