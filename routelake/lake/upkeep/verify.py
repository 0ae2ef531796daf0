"""Verification: reads every file that a snapshot refers to, checks its checksums, and counts its rollups again."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from routelake.errors import FormatError, InputError
from routelake.lake.catalog.merge import column, merge
from routelake.lake.format import keys, packing, parquet, token_file
from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.format.expert_ids import checked_experts
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.rollup import Cell, Rollup
from routelake.lake.read.live_rollups import describe, rows_by, stretch_of
from routelake.lake.read.ranged_fetch import Fetcher, files_of
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import parallel_map
from routelake.lake.upkeep.compact_tokens import routed_rows, rows_by_file
from routelake.lake.upkeep.lost_commits import cut_commits, lost_commits
from routelake.lake.upkeep.task_runner import TaskRunner

_DAMAGE = (FormatError, MissingObjectError)
_Counts = dict[str, dict[Cell, Any]]  # by rollup file


@dataclass(frozen=True, kw_only=True)
class Problem:
    message: str  # names the file
    request_ids: tuple[str, ...] = ()  # the requests that it holds


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    files: int
    problems: tuple[Problem, ...]

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(look: Callable[[], Snapshot], run_tasks: TaskRunner) -> VerifyReport:
    """`look` gives a snapshot that has been read anew from the store."""
    while True:
        try:
            snapshot = look()
        except _DAMAGE as error:
            return VerifyReport(files=0, problems=(Problem(message=str(error)),))
        try:
            report = _check(snapshot, run_tasks)
            report = replace(report, problems=(*_lost(snapshot, look), *report.problems))
        except _DAMAGE as error:
            report = VerifyReport(files=0, problems=(Problem(message=str(error)),))
        if report.ok or look().state.checkpoint_number == snapshot.state.checkpoint_number:
            return report  # otherwise gc may have removed files under us


def _lost(snapshot: Snapshot, look: Callable[[], Snapshot]) -> list[Problem]:
    store, run_keys = snapshot.store, snapshot.manifest.keys
    areas = map(run_keys.area, ("tokens", "expert_load", keys.BOOKKEEPING, "commits"))
    files = list(chain(*parallel_map(store.list_keys, areas)))
    lost = cut_commits(store, run_keys, files, snapshot.state.cursors)
    lost |= lost_commits(store, run_keys, files, lambda: look().state.cursors)
    return [Problem(message=message) for _, message in sorted(lost.items())]


def _check(snapshot: Snapshot, run_tasks: TaskRunner) -> VerifyReport:
    store, manifest, state = snapshot.store, snapshot.manifest, snapshot.state
    # Stored rollups count superseded segments too, and those that were deleted since the checkpoint.
    segments = pa.concat_tables(of_kind(entries, Kind.SEGMENT) for entries in state.everything).combine_chunks()
    jobs = [segments.take(rows) for rows in rows_by_file(segments).values()]
    expected: dict[str, Rollup] = defaultdict(lambda: Rollup(manifest))
    problems = []
    checkpointed = state.checkpoint.head.rollups if state.checkpoint else []
    incomplete = {file.key for file in checkpointed if file.expired}  # they may count more than we can see
    for job, result in zip(jobs, run_tasks(partial(_check_tokens, store, manifest), jobs), strict=True):
        if isinstance(result, Problem):
            problems.append(result)
            incomplete.update(job["rollup_file"].drop_null().to_pylist())
        else:
            for key, cells in result.items():
                expected[key].merge(cells)

    def check_rollup(key: str) -> Problem | None:
        try:
            surplus = Rollup(manifest).load(store.get(key), store.locate(key))
        except _DAMAGE as error:
            return Problem(message=str(error))
        cells = surplus.merge(expected[key].cells if key in expected else {}, sign=-1).cells.values()
        if any(key not in incomplete or (counts < 0).any() for counts in cells):
            return Problem(message=f"{store.locate(key)} is damaged: its counts differ from the token files'")
        return None

    rollups = sorted({*segments["rollup_file"].drop_null().unique().to_pylist(), *(file.key for file in checkpointed)})
    problems += filter(None, parallel_map(check_rollup, rollups))
    catalog_files = len(state.commits) + (len(state.checkpoint.files) + 1 if state.checkpoint else 0)
    return VerifyReport(files=len(jobs) + len(rollups) + catalog_files, problems=tuple(problems))


def _begins_as_listed(data: bytes, segments: pa.Table) -> bool:
    """Whether each entry's first and last row lie in the stretch that it names, at the positions that it gives them."""
    rows = parquet.open_file(data).read(["segment_row", "position"], use_threads=False)
    firsts, starts = column(segments, "segment_row"), column(segments, "start")
    return all(
        np.array_equal(column(rows, "segment_row")[firsts + offset], firsts)
        and np.array_equal(column(rows, "position")[firsts + offset], starts + offset)
        for offset in (0, column(segments, "stop") - 1 - starts)
    )


def _check_tokens(store: Store, manifest: Manifest, segments: pa.Table) -> _Counts | Problem:
    """Check one token file against its segments' entries, and count it."""
    [file], shape = files_of(segments.slice(0, 1)), manifest.shape
    location = store.locate(file.file)
    try:
        data = Fetcher(store).whole(file)
        tokens = token_file.decode(data, shape, location)
        firsts, size = column(segments, "segment_row"), len(tokens.valid)
        ends = firsts + column(segments, "stop") - column(segments, "start")
        # A file may have more than its entries say: one that a writer holds keeps rows that compaction has hidden.
        if ends.max() > size or (routed_rows(segments, firsts, size) & ~tokens.valid).any():
            raise FormatError(f"{location} is damaged: its rows are not those that the catalog lists")
        if not _begins_as_listed(data, segments):
            raise FormatError(f"{location} is damaged: its positions are not those that the catalog lists")
        try:
            checked_experts(packing.unpack(tokens.words[:, tokens.valid], shape), shape, 0)
        except InputError as error:
            raise FormatError(f"{location} is damaged: it holds impossible expert ids") from error
    except _DAMAGE as error:
        return Problem(message=str(error), request_ids=tuple(sorted(segments["request_id"].unique().to_pylist())))

    merged = merge(segments)
    described, counts = describe(merged.segments), {}
    for key, wanted in rows_by("rollup_file", merged, np.ones_like(merged.spans.wins), merged.spans.sampled).items():
        stretches = []
        for rows in wanted:
            segment = described[rows.segment]
            first = segment["segment_row"] + rows.start - segment["start"]
            part = tokens[first : first + rows.stop - rows.start]
            stretches.append(stretch_of(rows, segment, part.words, part.policy_version))
        counts[key] = Rollup(manifest).add(stretches).cells
    return counts
