"""One run's catalog, rollups and token files as the views read them. Nothing is worked out until a query needs it."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.internal import Merged, Snapshot, column, files_of, whole_segments
from routelake.lake.threads import cached_property
from routelake.query import appended, conflicts, life, request_rows, tallies, token_files
from routelake.query.bridge import Listing, Source, in_memory
from routelake.query.carried import Carried
from routelake.query.file_cache import FileCache
from routelake.query.load_sums import LoadSums, Remembered
from routelake.query.rollup_shares import NONE, RollupFile

CATALOG_TABLES = (
    *("totals", "requests", "segments", "spans", "gaps", "rollups", "expired_steps", "tallies", "arrivals"),
    *("metrics", "rewinds", "attempt_totals", "open_writers", "upkeep"),
)
_FILES_PER_RUN = 2**32
_ROW_GROUP = 1 << 15  # DuckDB shares row groups among its threads, and skips those that a filter rules out


class _History:
    """What has been worked out for the earlier snapshots of a run."""

    def __init__(self, cache: FileCache) -> None:
        self.requests, self.conflicts = Carried(), conflicts.Watch()
        self.tallies, self.arrivals = Carried(tallies.sum_tallies), Carried(tallies.sum_arrivals)
        self.metrics = appended.Appended(lambda snapshot: snapshot.state.metrics, appended.more_metrics)
        self.rollups: appended.Appended[appended.Rollups] = appended.Appended(
            partial(appended.rollups_of, cache), partial(appended.more_rollups, cache)
        )
        self.load = Remembered()


class RunTables:
    """`number` sets this run's file ids apart from those of the connection's other runs. SQL calls the run `name`."""

    def __init__(self, snapshot: Snapshot, number: int, file_cache: FileCache, name: str | None = None) -> None:
        self.snapshot = snapshot
        self.name = snapshot.manifest.name if name is None else name
        self._cache = file_cache
        self._first_file = number * _FILES_PER_RUN
        self._history = _History(file_cache)
        self._looked_up: dict[frozenset[str], tuple[Merged, pa.Table]] = {}
        self.catalog_file: Callable[[str], Source] = cache(lambda name: in_memory(encode(getattr(self, name))))

    def followed_by(self, snapshot: Snapshot, number: int) -> "RunTables":
        """The tables of a later snapshot of this run. Its requests, sums and alerts cost only what has changed."""
        later = RunTables(snapshot, number, self._cache, self.name)
        later._history = self._history
        return later

    @property
    def totals(self) -> pa.Table:
        """The run's one row."""
        requests = self.requests
        sums = {name: pc.sum(requests[name], min_count=0).as_py() for name in ("tokens", "routed_tokens")}
        table = runs_table([self]).drop_columns("run")
        for name, count in ({"requests": len(requests)} | sums).items():
            table = table.append_column(name, pa.array([count], pa.int64()))
        return table

    @cached_property
    def requests(self) -> pa.Table:
        return self._carried(self._history.requests, request_rows.requests)

    @cached_property
    def tallies(self) -> pa.Table:
        rows = partial(tallies.tally_rows, labels=self.snapshot.manifest.rollup_labels)
        return self._carried(self._history.tallies, rows)

    @cached_property
    def arrivals(self) -> pa.Table:
        return self._carried(
            self._history.arrivals, lambda merged, _: tallies.arrival_rows(whole_segments(merged.segments))
        )

    @cached_property
    def watched_conflicts(self) -> pa.Table:
        """It reads token files, so it is no catalog table."""
        return self._history.conflicts.at(self.snapshot, self.requests)

    def _carried(self, carried: Carried, rows: Callable[[Merged, pa.Table], pa.Table]) -> pa.Table:
        def rows_of(request_ids: Collection[str] | None) -> pa.Table:
            if request_ids is None:
                return rows(self.snapshot.merged, self.snapshot.requests)
            if (key := frozenset(request_ids)) not in self._looked_up:
                self._looked_up[key] = self.snapshot.lookup(key)
            return rows(*self._looked_up[key])

        return carried.at(self.snapshot, rows_of)

    @property
    def segments(self) -> pa.Table:
        return whole_segments(self.snapshot.merged.segments)

    @cached_property
    def spans(self) -> pa.Table:
        spans = request_rows.spans(self.snapshot.merged, self.snapshot.requests)
        file_ids = self._file_ids(self.snapshot.merged.segments["file"], self._token_files["file"])
        return spans.append_column("file_id", file_ids.take(spans["precedence"]))

    @property
    def gaps(self) -> pa.Table:
        return request_rows.gaps(self.snapshot.merged, self.snapshot.requests)

    @property
    def metrics(self) -> pa.Table:
        return self._history.metrics.at(self.snapshot)

    @property
    def rewinds(self) -> pa.Table:
        return life.rewinds(self.snapshot)

    @property
    def attempt_totals(self) -> pa.Table:
        return life.attempt_totals(self.snapshot)

    @property
    def open_writers(self) -> pa.Table:
        return life.open_writers(self.snapshot)

    @property
    def upkeep(self) -> pa.Table:
        return life.upkeep(self.snapshot)

    @cached_property
    def load(self) -> LoadSums:
        steps, files, files_by_step = self._rollups.steps, self._rollups.files, defaultdict(list)
        for key, step in zip(steps["rollup_file"].to_pylist(), column(steps, "step", NONE).tolist(), strict=True):
            files_by_step[step].append(files[key])
        return LoadSums(self.snapshot, dict(files_by_step), self._history.load)

    @property
    def rollups(self) -> pa.Table:
        steps = self._rollups.steps
        return pa.table({"step": steps["step"], "file_id": self._file_ids(steps["rollup_file"], self._rollup_files)})

    @property
    def expired_steps(self) -> pa.Table:
        """The steps that have load and no segments. A rollup may also list those that were deleted or superseded."""
        listed = self._rollups.steps
        listed = listed.filter(pc.invert(pc.is_in(listed["step"], self.arrivals["step"].combine_chunks())))
        if not len(listed):
            return listed.select(["step"])
        deleted = self.snapshot.state.unsettled.deleted
        doubtful = pc.is_in(listed["step"], of_kind(deleted, Kind.SEGMENT)["step"].combine_chunks())
        timeline = self.snapshot.state.timeline
        if rewound := [NONE] if timeline.abandoned else [rewind.step for rewind in timeline.rewinds]:
            doubtful = pc.or_(doubtful, column(listed, "step", NONE) >= min(rewound))
        steps = set(listed["step"].filter(pc.invert(doubtful)).to_pylist())
        doubted = set(listed["step"].filter(doubtful).to_pylist())
        with_load = self.load.with_load([NONE if step is None else step for step in doubted])
        steps |= {None if step == NONE else step for step in with_load}
        return pa.table({"step": pa.array(steps, pa.int64())})

    def list_tokens(self) -> Listing:
        store, files = self.snapshot.store, files_of(self._token_files)
        return self._listing([partial(token_files.verified, store, file, self._cache) for file in files])

    def list_rollups(self) -> Listing:
        files = [self._rollups.files[key] for key in self._rollup_files.to_pylist()]
        return self._listing([partial(_opened, file) for file in files])

    @cached_property
    def _rollups(self) -> appended.Rollups:
        return self._history.rollups.at(self.snapshot)

    # Files are numbered in order of step: DuckDB skips those outside the range of the numbers that a filter leaves.

    @cached_property
    def _rollup_files(self) -> pa.Array:
        return self._rollups.steps.sort_by("step")["rollup_file"].unique()

    @cached_property
    def _token_files(self) -> pa.Table:
        """A segment of each file."""
        segments = self.snapshot.merged.segments
        order = np.argsort(column(segments, "step"), kind="stable")
        files = segments["file"].take(order).combine_chunks()
        return segments.take(order[pc.index_in(files.unique(), files).to_numpy()])

    def _file_ids(self, keys: pa.ChunkedArray, files: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.add(pc.index_in(keys, files).cast(pa.int64()), self._first_file)

    def _listing(self, files: Sequence[Callable[[], Source]]) -> Listing:
        return {f"file_id={file_id}": file for file_id, file in enumerate(files, self._first_file)}


def _opened(file: RollupFile) -> Source:
    return in_memory(file.read())


def encode(table: pa.Table, readable: bool = True) -> memoryview:
    """A catalog table as Parquet. If it is not `readable`, no statistics let DuckDB pass over it unread."""
    table = table.append_column("readable", pa.repeat(readable, len(table)))
    sink = pa.BufferOutputStream()
    options = {"compression": "none", "use_dictionary": False, "store_schema": False, "write_statistics": readable}
    pq.write_table(table, sink, _ROW_GROUP, write_batch_size=_ROW_GROUP, **options)
    return memoryview(sink.getvalue())


def runs_table(runs: Sequence[RunTables]) -> pa.Table:
    snapshots = [run.snapshot for run in runs]
    manifests = [snapshot.manifest for snapshot in snapshots]
    shapes = [manifest.shape for manifest in manifests]
    columns = {
        "run": ([run.name for run in runs], pa.string()),
        "model": ([manifest.model for manifest in manifests], pa.string()),
        "num_layers": ([shape.num_layers for shape in shapes], pa.int32()),
        "num_experts": ([shape.num_experts for shape in shapes], pa.int32()),
        "top_k": ([shape.top_k for shape in shapes], pa.int32()),
        "moe_layers": ([shape.moe_layers for shape in shapes], pa.list_(pa.int32())),
        "ranked": ([manifest.ranked for manifest in manifests], pa.bool_()),
        "rollup_labels": ([manifest.rollup_labels for manifest in manifests], pa.list_(pa.string())),
        "metadata": ([json.dumps(manifest.metadata) for manifest in manifests], pa.string()),
        "finished": ([snapshot.state.finished for snapshot in snapshots], pa.bool_()),
        "attempt": ([snapshot.state.attempt for snapshot in snapshots], pa.int32()),
        "format_version": ([manifest.format_version for manifest in manifests], pa.int32()),
    }
    return pa.table({name: pa.array(values, kind) for name, (values, kind) in columns.items()})
