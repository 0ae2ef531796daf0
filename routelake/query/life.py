"""The tables of a run's life: its attempts, its writers and its upkeep."""

from dataclasses import asdict

import numpy as np
import pyarrow as pa

from routelake.lake.format import timeline
from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.format.parquet import TIME
from routelake.lake.internal import Snapshot, column, read_upkeep_status

_UPKEEP = pa.schema(
    {
        "succeeded_at": TIME,
        "failed_at": TIME,
        "error": pa.string(),
        "every": pa.float64(),
        "keep_steps": pa.int64(),
        "keep_for": pa.float64(),
        "keep_bytes": pa.int64(),
        "dropped_through_step": pa.int64(),
    }
)


def rewinds(snapshot: Snapshot) -> pa.Table:
    """A row for each attempt. The first was begun by no rewind."""
    rows = [{"attempt": 0}, *(rewind._asdict() for rewind in snapshot.state.timeline.rewinds)]
    return pa.Table.from_pylist(rows, timeline.SCHEMA)


def attempt_totals(snapshot: Snapshot) -> pa.Table:
    """What each attempt wrote that is still stored."""
    entries = snapshot.state.everything
    live, superseded = (
        of_kind(each, Kind.SEGMENT).select(["attempt", "step", "request_id"])
        for each in (entries.live, entries.superseded)
    )
    both = pa.concat_tables([live, superseded])
    hidden = pa.chunked_array([pa.nulls(len(live), pa.string()), *superseded["request_id"].chunks])
    counted = [("step", "max"), ("request_id", "count_distinct"), ("hidden", "count_distinct")]
    totals = both.append_column("hidden", hidden).group_by("attempt", use_threads=False).aggregate(counted)
    totals = totals.filter(np.asarray(column(totals, "attempt", 0) <= snapshot.state.attempt))
    names = {"step_max": "last_step", "request_id_count_distinct": "requests"}
    return totals.rename_columns(names | {"hidden_count_distinct": "superseded_requests"})


def open_writers(snapshot: Snapshot) -> pa.Table:
    writers = [writer for writer, cursor in snapshot.state.cursors.items() if not cursor.sealed]
    return pa.table({"writer": pa.array(writers, pa.string())})


def upkeep(snapshot: Snapshot) -> pa.Table:
    """One row, of NULLs if the run has never been tended."""
    status = read_upkeep_status(snapshot.store, snapshot.manifest)
    return pa.Table.from_pylist([asdict(status) | asdict(status.retention) if status else {}], _UPKEEP)
