"""The heavy scans of sql/scans.sql and sql/compare.sql in two steps, so that the first can run on parts of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from routelake.errors import InputError
from routelake.lake.internal import Snapshot, snapshot_of, store_of
from routelake.lake.run import Run
from routelake.query import results
from routelake.query.connection import _SCAN_FILTERS
from routelake.query.timelines import name_beside_others

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@dataclass(frozen=True)
class Scan:
    macro: str
    arguments: tuple[str, ...]
    filters: Mapping[str, Any]

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.filters) - set(_SCAN_FILTERS)):
            raise InputError(f"there is no filter {unknown[0]!r}; there are {', '.join(_SCAN_FILTERS)}")

    def over(self, runs: Sequence[Run]) -> tuple["Scan", dict[str, Snapshot]]:
        """The runs by the names that a connection must give them, and the scan with those. It ends with its runs.

        So two attempts of one run are kept apart.
        """
        if len({run.name for run in runs}) < len({(run.name, store_of(run).url) for run in runs}):
            raise InputError(f"cannot compare runs of two lakes that are both named {runs[0].name!r}")
        snapshots = [snapshot_of(run) for run in runs]
        names = [name_beside_others(snapshot) for snapshot in snapshots]
        if len(set(names)) < len(set(zip(names, (run.name for run in runs), strict=True))):
            raise InputError(f"{names[0]!r} names both a run and an attempt of another")
        return replace(self, arguments=(*self.arguments[: -len(runs)], *names)), dict(
            zip(names, snapshots, strict=True)
        )

    def count(self, connection: "DuckDBPyConnection") -> pa.Table:
        filters = {name: value for name, value in self.filters.items() if value is not None}
        marks = ["?"] * len(self.arguments) + [f"{name} := ?" for name in filters]
        query = f"FROM internal.{self.macro}_counts({', '.join(marks)})"
        with results.our_errors():
            return connection.sql(query, params=[*self.arguments, *filters.values()]).to_arrow_table()

    def finish(self, connection: "DuckDBPyConnection", counts: pa.Table) -> pa.Table:
        connection.register("counts", counts)
        return connection.sql(f"FROM internal.{self.macro}_from('counts') ORDER BY ALL").to_arrow_table()


def coactivation_scan(run: str, filters: Mapping[str, Any]) -> Scan:
    return Scan("coactivation", (run,), filters)


def comparison_scan(run_a: str, run_b: str, per: str, filters: Mapping[str, Any]) -> Scan:
    if per not in ("layer", "position", "request"):
        raise InputError(f"per must be 'layer', 'position' or 'request', not {per!r}")
    return Scan("compare", ("request_id" if per == "request" else per, run_a, run_b), filters)
