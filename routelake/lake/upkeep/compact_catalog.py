"""Compaction's work on entries and rollups: what the merge decided is written down, so readers need not correct."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.merge import Flags, Merged
from routelake.lake.format import commit
from routelake.lake.format.checkpoint import RollupFile
from routelake.lake.format.rollup import Rollup
from routelake.lake.format.versions import RANGES
from routelake.lake.read.live_rollups import LiveRollups
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.threads import parallel_map

ROLLUP_COUNTS = 1 << 21  # numbers in a full rollup file
HIDDEN_REASON = "another segment holds these rows"

_ROLLUPS_AT_ONCE = 32


def changed_spans(merged: Merged) -> tuple[Flags, Flags]:
    """The spans whose routing is hidden, and those whose routing counts as a response on another segment's word."""
    spans = merged.spans
    return spans.routed & ~spans.wins, spans.routed & spans.wins & (spans.response != spans.sampled)


def resolve_overlaps(merged: Merged, spared: Collection[str]) -> tuple[pa.Table, set[str]]:
    """The segments with hidden rows marked as missing, and the token files that hold such rows."""
    segments, spans = merged.segments, merged.spans
    resolved = ~commit.among(segments, "request_id", spared)[spans.segment]
    hidden, rephased = (flags & resolved for flags in changed_spans(merged))
    for name, chosen in (("missing", hidden), ("responses", rephased)):
        if chosen.any():
            lists = [[tuple(each.values()) for each in ranges or ()] for ranges in segments[name].to_pylist()]
            for row, start, stop in zip(
                *(v[chosen].tolist() for v in (spans.segment, spans.start, spans.stop)), strict=True
            ):
                if lists[row] and lists[row][-1][1] == start:
                    start = lists[row].pop()[0]
                lists[row].append((start, stop))
            segments = commit.with_column(segments, name, pa.array(map(sorted, lists), RANGES, size=len(lists)))
    touched = np.zeros(len(segments), bool)
    touched[spans.segment[hidden]] = True
    reasons = pc.coalesce(segments["missing_reason"], pc.if_else(touched, HIDDEN_REASON, pa.scalar(None, pa.string())))
    stale = set(segments["file"].filter(touched).unique().to_pylist())
    return commit.with_column(segments, "missing_reason", reasons), stale


def damaged_rollups(snapshot: Snapshot, live: LiveRollups) -> set[str]:
    """Among the checkpoint's, which no compaction would otherwise read again."""
    keys = [file.key for file in snapshot.state.checkpoint.head.rollups] if snapshot.state.checkpoint else []
    verdicts = parallel_map(lambda key: live.intact(key) is None, keys, threads=8)
    return {key for key, is_damaged in zip(keys, verdicts, strict=True) if is_damaged}


def merge_rollups(
    snapshot: Snapshot, live: LiveRollups, expired: Collection[str], damaged: Collection[str], number: int
) -> tuple[list[RollupFile], dict[str, str]]:
    """Write the rollups of checkpoint `number`. Return them all, and where each old file's counts are now.

    `expired` names the old files that count routing which this checkpoint drops.
    """
    manifest, checkpoint = snapshot.manifest, snapshot.state.checkpoint
    known = {file.key: file for file in checkpoint.head.rollups} if checkpoint else {}
    expired = {*expired, *(key for key, file in known.items() if file.expired)}
    by_step = (
        live.steps.sort_by([("step", "ascending"), ("rollup_file", "ascending")])["rollup_file"].unique().to_pylist()
    )
    clean = {key for key in by_step if key in known and key not in damaged and not live.is_stale(key)}
    if all(key in clean for key in by_step if key not in known or not known[key].full):
        kept = clean  # no small file has anything to take in
    else:
        kept = {key for key in clean if known[key].full}
    files = [known[key]._replace(expired=key in expired) for key in by_step if key in kept]
    moves = {key: key for key in kept}
    full_cells = ROLLUP_COUNTS // (manifest.shape.num_moe_layers * manifest.shape.num_experts)
    pending = [key for key in by_step if key not in kept]
    joined, sources = Rollup(manifest), []
    for key, rollup in _loaded(live, pending):
        joined.merge(rollup.cells)
        sources.append(key)
        if len(joined) >= full_cells or key == pending[-1]:
            if joined:
                target = manifest.keys.rollup_file(manifest.keys.new_checkpoints_stem(number))
                snapshot.store.put(target, joined.encode())
                steps = list({cell.step: None for cell in joined.cells})
                files.append(RollupFile(target, steps, len(joined) >= full_cells, not expired.isdisjoint(sources)))
                moves |= dict.fromkeys(sources, target)
            joined, sources = Rollup(manifest), []
    return files, moves


def _loaded(live: LiveRollups, keys: list[str]) -> Iterator[tuple[str, Rollup]]:
    for first in range(0, len(keys), _ROLLUPS_AT_ONCE):
        some = keys[first : first + _ROLLUPS_AT_ONCE]
        yield from zip(some, parallel_map(live.load_or_mend, some, threads=8), strict=True)
