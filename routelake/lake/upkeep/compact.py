"""Compaction: writes new files beside the old, then publishes the next checkpoint with one conditional put."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.catalog.merge import column
from routelake.lake.catalog.unfinished import unfinished_heads
from routelake.lake.format import checkpoint, commit
from routelake.lake.format.checkpoint import Head
from routelake.lake.format.commit import Kind, among, of_kind
from routelake.lake.format.token_file import TokenFile
from routelake.lake.read.live_rollups import LiveRollups
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError
from routelake.lake.upkeep import compact_catalog, compact_tokens
from routelake.lake.upkeep.retention import expired_requests
from routelake.lake.upkeep.task_runner import TaskRunner

_REQUESTS_AT_ONCE = 2048


@dataclass(frozen=True, kw_only=True)
class CompactReport:
    commits: int  # taken into the checkpoint
    files_before: int  # token files
    files_after: int
    expired_requests: int


def compact(
    look: Callable[[], Snapshot], keep_steps: int | None, dry_run: bool, run_tasks: TaskRunner
) -> CompactReport:
    """`look` gives the run's newest snapshot. Whoever loses the race for a checkpoint starts again."""
    while True:
        earlier = look()
        number = _next_number(earlier, dry_run)
        snapshot = look()
        # A delete that was made before a segment we see may have been missed by the look that found the segment, but
        # not by the next. So what only the second look found is left for a later compaction to resolve.
        in_flux = snapshot.changed_since(earlier)
        if in_flux is None:
            continue
        try:
            report, head = _attempt(snapshot, number, in_flux, keep_steps, dry_run, run_tasks)
        except (FormatError, MissingObjectError):
            if look().state.checkpoint_number == snapshot.state.checkpoint_number:
                raise
            continue  # another compaction won, and gc has removed what we were reading
        if head is None:
            return report
        snapshot.store.put_if_absent(snapshot.manifest.keys.checkpoint(number), head.encode(snapshot.manifest.version))
        published = look().state.checkpoint  # the put's answer is not enough: gc frees old numbers
        if published and published.head.entries == head.entries:
            return report


def _next_number(snapshot: Snapshot, dry_run: bool) -> int:
    """Unfinished heads are skipped. One may yet be finished, so it gets a mark that keeps gc from relying on it."""
    store, run_keys = snapshot.store, snapshot.manifest.keys
    number = snapshot.state.checkpoint_number + 1
    while unfinished_heads(store, run_keys, [number]):
        if not dry_run:
            store.put(run_keys.skipped(number), b"")
        number += 1
    return number


def _attempt(
    snapshot: Snapshot, number: int, in_flux: set[str], keep_steps: int | None, dry_run: bool, run_tasks: TaskRunner
) -> tuple[CompactReport, Head | None]:
    state, manifest = snapshot.state, snapshot.manifest
    live, deleted, _ = state.everything
    expired = set() if keep_steps is None else expired_requests(snapshot, keep_steps) - in_flux
    spared = _spared(snapshot, in_flux) - expired

    everything = of_kind(live, Kind.SEGMENT)
    resolved, stale = compact_catalog.resolve_overlaps(snapshot.merged_unsettled, spared)
    settled = everything.filter(~among(everything, "request_id", resolved["request_id"].combine_chunks()))
    segments = pa.concat_tables([settled, resolved]).combine_chunks()
    is_expired = among(segments, "request_id", expired)
    gone, segments = segments.filter(is_expired), segments.filter(~is_expired)
    stale |= set(gone["file"].unique().to_pylist()) | set(deleted["file"].unique().to_pylist())
    joins = compact_tokens.plan_joins(segments, stale, manifest.shape)

    report = CompactReport(
        commits=len(state.commits),
        files_before=len(everything["file"].unique()),
        files_after=len(segments["file"].unique()) - sum(join.num_files - 1 for join in joins),
        expired_requests=len(expired),
    )
    was_spared = set(state.checkpoint.head.unsettled) if state.checkpoint else set()
    if dry_run:
        return report, None
    live_rollups = LiveRollups(snapshot, spared)
    damaged = compact_catalog.damaged_rollups(snapshot, live_rollups)
    skips = number > state.checkpoint_number + 1
    if not (state.commits or joins or expired or spared != was_spared or damaged or skips):
        return report, None

    count_expired = gone["rollup_file"].unique().to_pylist()
    rollups, moves = compact_catalog.merge_rollups(snapshot, live_rollups, count_expired, damaged, number)
    segments = compact_tokens.rewrite(snapshot, segments, joins, number, run_tasks)
    old = segments["rollup_file"].combine_chunks().dictionary_encode()
    new = pa.array([moves.get(key) for key in old.dictionary.to_pylist()], pa.string())
    segments = commit.with_column(segments, "rollup_file", new.take(old.indices))

    annotations = of_kind(live, Kind.ANNOTATION)
    annotations = annotations.filter(~among(annotations, "request_id", expired))
    entries = pa.concat_tables([segments, annotations, _early_deletes(snapshot)])
    key = manifest.keys.entries_file(manifest.keys.new_checkpoints_stem(number))
    data, first_ids, last_ids = checkpoint.encode_entries(entries, manifest.version)
    snapshot.store.put(key, data)
    file = TokenFile.describe(key, data)
    return report, Head(
        state.cursors, state.finished, file, first_ids, last_ids, sorted(spared), rollups, state.attempt
    )


def _spared(snapshot: Snapshot, in_flux: set[str]) -> set[str]:
    """The requests whose overlaps stay: a conflict's segments must remain readable one by one."""
    merged = snapshot.merged_unsettled
    hidden, rephased = compact_catalog.changed_spans(merged)
    changed = merged.segments["request_id"].take(merged.spans.segment[hidden | rephased]).unique().to_pylist()
    spared = in_flux.intersection(changed)
    for first in range(0, len(changed), _REQUESTS_AT_ONCE):
        spared |= snapshot.conflicts(changed[first : first + _REQUESTS_AT_ONCE])
    return spared


def _early_deletes(snapshot: Snapshot) -> pa.Table:
    """The deletes whose target's commit this snapshot has not seen yet."""
    deletes = of_kind(snapshot.state.everything.live, Kind.DELETE)
    writers = deletes["target_writer"].combine_chunks().dictionary_encode()
    seen = np.array(
        [snapshot.state.cursor(writer).next_sequence for writer in writers.dictionary.to_pylist()], np.int64
    )
    return deletes.filter(column(deletes, "target_sequence") >= seen[np.asarray(writers.indices)])
