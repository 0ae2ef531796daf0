"""The catalog of each run as the Arrow tables that the views stand on."""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.fetch import files_of
from routelake.lake.merge import Merged, column
from routelake.lake.recount import LiveRollups
from routelake.lake.snapshot import Snapshot
from routelake.query.bridge import Bridge

ROLLUPS = "expert_load"


@dataclass(frozen=True)
class RunTables:
    runs: pa.Table
    requests: pa.Table
    segments: pa.Table
    spans: pa.Table
    gaps: pa.Table
    rollups: pa.Table


def run_tables(snapshot: Snapshot, bridge: Bridge, token_folder: str) -> RunTables:
    """Build the tables, and add the run's files to the bridge."""
    merged, requests, name = snapshot.merged, snapshot.requests, snapshot.manifest.name
    files = files_of(merged.segments)
    # Files are numbered in order of step: DuckDB skips those outside the range of the numbers that a filter leaves.
    by_step = dict.fromkeys(files[row] for row in np.argsort(column(merged.segments, "step"), kind="stable"))
    file_ids = {file: bridge.add_token_file(token_folder, snapshot.store, file) for file in by_step}
    segments = merged.segments.append_column("file_id", pa.array([file_ids[file] for file in files], pa.int32()))
    spans = _spans(merged, segments)

    request, start, stop = merged.gaps
    gaps = pa.table({"request_id": requests["request_id"].take(request), "start": start, "stop": stop})

    live = LiveRollups(snapshot)
    keys = live.steps["rollup_file"].unique()
    rollup_ids = [bridge.add_small_file(ROLLUPS, partial(live.read, key)) for key in keys.to_pylist()]
    file_id = pa.array(rollup_ids, pa.int32()).take(pc.index_in(live.steps["rollup_file"], keys))
    rollups = pa.table({"step": live.steps["step"], "file_id": file_id})

    tables = (_run_row(snapshot), requests, segments, spans, gaps, rollups)
    return RunTables(*(table.add_column(0, "run", pa.repeat(name, len(table))) for table in tables))


def _spans(merged: Merged, segments: pa.Table) -> pa.Table:
    spans = merged.spans
    has_ids = column(segments, "prefix_crc")[spans.segment] >= 0
    winner_has_ids = has_ids[spans.wins][np.cumsum(spans.wins) - 1]
    columns = {
        "start": spans.start.astype(np.int32),
        "stop": spans.stop.astype(np.int32),
        "precedence": spans.segment,
        "wins": spans.wins,
        "routed": spans.routed,
        "response": spans.response,
        "shared": spans.shared,
        "lends_ids": has_ids & ~winner_has_ids,
    }
    held = segments.select(["request_id", "step", "file_id", "segment_row", "cached_tokens"]).take(spans.segment)
    return pa.table(dict(zip(held.column_names, held.columns, strict=True)) | columns)


def _run_row(snapshot: Snapshot) -> pa.Table:
    manifest, shape = snapshot.manifest, snapshot.manifest.shape
    columns = {
        "model": (manifest.model, pa.string()),
        "num_layers": (shape.num_layers, pa.int32()),
        "num_experts": (shape.num_experts, pa.int32()),
        "top_k": (shape.top_k, pa.int32()),
        "moe_layers": (shape.moe_layers, pa.list_(pa.int32())),
        "ranked": (manifest.ranked, pa.bool_()),
        "rollup_labels": (manifest.rollup_labels, pa.list_(pa.string())),
        "metadata": (json.dumps(manifest.metadata), pa.string()),
        "finished": (snapshot.state.finished, pa.bool_()),
    }
    return pa.table({name: pa.array([value], kind) for name, (value, kind) in columns.items()})
