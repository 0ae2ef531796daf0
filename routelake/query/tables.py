"""One run's catalog, rollups and token files as the views read them. Nothing is worked out until a query needs it."""

import json
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from routelake.lake.catalog.merge import column
from routelake.lake.catalog.snapshot import Snapshot
from routelake.lake.read.live_rollups import LiveRollups
from routelake.lake.read.ranged_fetch import files_of
from routelake.query.bridge import Listing, Source, in_memory, in_store

CATALOG_TABLES = ("requests", "segments", "spans", "gaps", "rollups")
_FILES_PER_RUN = 2**32
_CACHED_BYTES = 512 << 20


class RollupCache:
    """Rollup files as they were fetched and corrected. Beyond `_CACHED_BYTES` the oldest go."""

    def __init__(self) -> None:
        self._files: dict[Hashable, Source] = {}
        self._nbytes = 0
        self._lock = threading.Lock()

    def get(self, rollups: LiveRollups, key: str, corrections: Hashable) -> Source:
        if source := self._files.get((key, corrections)):
            return source
        source = in_memory(rollups.read(key))
        with self._lock:
            if self._files.setdefault((key, corrections), source) is source:
                self._nbytes += source.size
            while self._nbytes > _CACHED_BYTES and len(self._files) > 1:
                self._nbytes -= self._files.pop(next(iter(self._files))).size
        return source


class RunTables:
    """`number` sets this run's file ids apart from those of the connection's other runs."""

    def __init__(self, snapshot: Snapshot, number: int, rollup_cache: RollupCache) -> None:
        self.snapshot = snapshot
        self._rollup_cache = rollup_cache
        self._first_file = number * _FILES_PER_RUN
        self.catalog_file: Callable[[str], Source] = cache(self._encode)

    def _encode(self, name: str) -> Source:
        sink = pa.BufferOutputStream()
        pq.write_table(getattr(self, name), sink, compression="none", use_dictionary=False, store_schema=False)
        return in_memory(bytes(sink.getvalue()))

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

    def list_tokens(self) -> Listing:
        return self._listing([partial(in_store, self.snapshot.store, file) for file in files_of(self._token_files)])

    def list_rollups(self) -> Listing:
        live, keys = self._live_rollups, self._rollup_files.to_pylist()
        return self._listing([partial(self._rollup_cache.get, live, key, live.corrections(key)) for key in keys])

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
