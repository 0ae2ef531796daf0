"""One run's catalog, rollups and token files as the views read them. Nothing is worked out until a query needs it."""

import json
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from routelake.lake.format import parquet
from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.internal import LiveRollups, Snapshot, column, files_of
from routelake.lake.threads import cached_property
from routelake.query import token_files
from routelake.query.bridge import Listing, Source, in_memory
from routelake.query.file_cache import FileCache

CATALOG_TABLES = ("totals", "requests", "segments", "spans", "gaps", "rollups", "expired_steps")
_FILES_PER_RUN = 2**32


class RunTables:
    """`number` sets this run's file ids apart from those of the connection's other runs."""

    def __init__(self, snapshot: Snapshot, number: int, file_cache: FileCache) -> None:
        self.snapshot = snapshot
        self.name = snapshot.manifest.name
        self._cache = file_cache
        self._first_file = number * _FILES_PER_RUN
        self.catalog_file: Callable[[str], Source] = cache(lambda name: in_memory(encode(getattr(self, name))))

    @property
    def totals(self) -> pa.Table:
        """The run's one row."""
        requests = self.requests
        sums = {name: pc.sum(requests[name], min_count=0).as_py() for name in ("tokens", "routed_tokens")}
        table = runs_table([self.snapshot]).drop_columns("run")
        for name, count in ({"requests": len(requests)} | sums).items():
            table = table.append_column(name, pa.array([count], pa.int64()))
        return table

    @property
    def requests(self) -> pa.Table:
        return self.snapshot.requests

    @property
    def segments(self) -> pa.Table:
        return self.snapshot.merged.segments

    @cached_property
    def spans(self) -> pa.Table:
        spans, segments = self.snapshot.merged.spans, self.segments
        winner = spans.segment[spans.wins][np.cumsum(spans.wins) - 1]
        has_ids = column(segments, "prefix_crc") >= 0
        columns = {
            "step": segments["step"].take(winner),
            "file_id": self._file_ids(segments["file"], self._token_files["file"]).take(spans.segment),
            "start": spans.start.astype(np.int32),
            "stop": spans.stop.astype(np.int32),
            "precedence": spans.segment,
            "wins": spans.wins,
            "routed": spans.routed,
            "response": spans.response,
            "shared": spans.shared,
            "lends_ids": has_ids[spans.segment] & ~has_ids[winner],
        }
        names = ["request_id", "segment_row", "cached_tokens", "labels", "source", "captured_at"]
        return pa.table({name: segments[name].take(spans.segment) for name in names} | columns)

    @property
    def gaps(self) -> pa.Table:
        request, start, stop = self.snapshot.merged.gaps
        return pa.table({"request_id": self.requests["request_id"].take(request), "start": start, "stop": stop})

    @property
    def rollups(self) -> pa.Table:
        steps = self._live_rollups.steps
        return pa.table({"step": steps["step"], "file_id": self._file_ids(steps["rollup_file"], self._rollup_files)})

    @property
    def expired_steps(self) -> pa.Table:
        """The steps that have load and no segments. Until compaction, a rollup also lists those that were deleted."""
        listed, deleted = self._live_rollups.steps, self.snapshot.state.unsettled.deleted
        listed = listed.filter(pc.invert(pc.is_in(listed["step"], self.segments["step"].combine_chunks())))
        doubtful = pc.is_in(listed["step"], of_kind(deleted, Kind.SEGMENT)["step"].combine_chunks())
        steps = set(listed["step"].filter(pc.invert(doubtful)).to_pylist())
        doubted = set(listed["step"].filter(doubtful).to_pylist())
        for key in listed["rollup_file"].filter(doubtful).unique().to_pylist():
            corrected = self._read_rollup(key, self._live_rollups.corrections(key))
            cells = parquet.open_file(corrected.read(0, corrected.size)).read(["step"], use_threads=False)
            steps |= doubted.intersection(cells["step"].unique().to_pylist())
        return pa.table({"step": pa.array(steps, pa.int64())})

    def list_tokens(self) -> Listing:
        store, files = self.snapshot.store, files_of(self._token_files)
        return self._listing([partial(token_files.verified, store, file, self._cache) for file in files])

    def list_rollups(self) -> Listing:
        live, keys = self._live_rollups, self._rollup_files.to_pylist()
        return self._listing([partial(self._read_rollup, key, live.corrections(key)) for key in keys])

    def _read_rollup(self, key: str, corrections: Hashable) -> Source:
        return in_memory(self._cache.fetched((key, corrections), partial(self._live_rollups.read, key)))

    @cached_property
    def _live_rollups(self) -> LiveRollups:
        return LiveRollups(self.snapshot)

    # Files are numbered in order of step: DuckDB skips those outside the range of the numbers that a filter leaves.

    @cached_property
    def _rollup_files(self) -> pa.Array:
        return self._live_rollups.steps.sort_by("step")["rollup_file"].unique()

    @cached_property
    def _token_files(self) -> pa.Table:
        """A segment of each file."""
        order = np.argsort(column(self.segments, "step"), kind="stable")
        files = self.segments["file"].take(order).combine_chunks()
        return self.segments.take(order[pc.index_in(files.unique(), files).to_numpy()])

    def _file_ids(self, keys: pa.ChunkedArray, files: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.add(pc.index_in(keys, files).cast(pa.int64()), self._first_file)

    def _listing(self, files: Sequence[Callable[[], Source]]) -> Listing:
        return {f"file_id={file_id}": file for file_id, file in enumerate(files, self._first_file)}


def encode(table: pa.Table, readable: bool = True) -> bytes:
    """A catalog table as Parquet. If it is not `readable`, no statistics let DuckDB pass over it unread."""
    table = table.append_column("readable", pa.repeat(readable, len(table)))
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="none", use_dictionary=False, store_schema=False, write_statistics=readable)
    return bytes(sink.getvalue())


def runs_table(snapshots: Sequence[Snapshot]) -> pa.Table:
    manifests = [snapshot.manifest for snapshot in snapshots]
    shapes = [manifest.shape for manifest in manifests]
    columns = {
        "run": ([manifest.name for manifest in manifests], pa.string()),
        "model": ([manifest.model for manifest in manifests], pa.string()),
        "num_layers": ([shape.num_layers for shape in shapes], pa.int32()),
        "num_experts": ([shape.num_experts for shape in shapes], pa.int32()),
        "top_k": ([shape.top_k for shape in shapes], pa.int32()),
        "moe_layers": ([shape.moe_layers for shape in shapes], pa.list_(pa.int32())),
        "ranked": ([manifest.ranked for manifest in manifests], pa.bool_()),
        "rollup_labels": ([manifest.rollup_labels for manifest in manifests], pa.list_(pa.string())),
        "metadata": ([json.dumps(manifest.metadata) for manifest in manifests], pa.string()),
        "finished": ([snapshot.state.finished for snapshot in snapshots], pa.bool_()),
    }
    return pa.table({name: pa.array(values, kind) for name, (values, kind) in columns.items()})
