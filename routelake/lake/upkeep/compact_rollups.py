"""Compaction's work on rollups: new ones are added up and corrected, and neighbours of like size are merged."""

import random
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import groupby, takewhile

import pyarrow as pa

from routelake.lake.format.checkpoint import RollupFile
from routelake.lake.format.ledger import numbers
from routelake.lake.format.rollup import Rollup
from routelake.lake.read.live_rollups import LiveRollups
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.threads import parallel_map
from routelake.lake.upkeep.join_plan import like_sized

ROLLUP_COUNTS = 1 << 21  # numbers in a full rollup file

_GROWTH = 8
SHARE_OF_LIMIT = 0.5  # that the counts of dropped routing may take, under a limit of size
_FILES_IN_LIMIT = 32
_ROLLUPS_AT_ONCE = 8


def damaged_rollups(files: Sequence[RollupFile], live: LiveRollups, at_most: int) -> set[str]:
    """Among so many of the checkpoint's, which no compaction would otherwise read again."""
    keys = random.Random().sample([file.key for file in files], min(at_most, len(files)))
    verdicts = parallel_map(lambda key: live.intact(key) is None, keys, threads=8)
    return {key for key, is_damaged in zip(keys, verdicts, strict=True) if is_damaged}


def beyond_limit(files: Sequence[RollupFile], cohorts: pa.Table, keep_bytes: int | None) -> set[str]:
    """The oldest of those that count only dropped routing. Otherwise they would in the end fill any limit of size."""
    excess = 0 if keep_bytes is None else sum(file.size for file in files) - SHARE_OF_LIMIT * keep_bytes
    if excess <= 0:
        return set()
    oldest = numbers(cohorts, "first_at").min(initial=2**62) / 1e6
    dropped = set()
    for file in files:
        if excess > 0 and file.newest and file.newest.timestamp() < oldest:
            dropped.add(file.key)
            excess -= file.size
    return dropped


def merge_rollups(
    snapshot: Snapshot,
    live: LiveRollups,
    known: Sequence[RollupFile],
    new: Sequence[str],
    covered_until: datetime | None,
    expired: Collection[str],
    damaged: Collection[str],
    number: int,
    thorough: bool,
    keep_bytes: int | None,
) -> tuple[list[RollupFile], dict[str, RollupFile]]:
    """Write the rollups of checkpoint `number`. Return them all, and where each old file's counts are now.

    `new` are those of the commits, and `expired` names the ones that count routing which this checkpoint drops.
    """
    manifest = snapshot.manifest
    full_cells = max(ROLLUP_COUNTS // (manifest.shape.num_moe_layers * manifest.shape.num_experts), 1)
    if keep_bytes is not None and (nbytes := sum(file.size for file in known)):
        cells_in_limit = keep_bytes * sum(file.cells for file in known) // nbytes
        full_cells = max(min(full_cells, cells_in_limit // _FILES_IN_LIMIT), 1)
    first_new = known[-1].number + 1 if known else 0
    sources = [*known, *(RollupFile(key, [], False, False, first_new + at) for at, key in enumerate(new))]
    sources = [
        file._replace(expired=file.expired or file.key in expired, newest=file.newest or covered_until)
        for file in sources
    ]
    changed = {*new, *damaged, *(file.key for file in known if live.is_stale(file.key))}

    if thorough:
        small = [file.key for file in sources if not file.full]
        joining = changed.union(small if changed.intersection(small) else ())
    else:
        tail = list(takewhile(lambda file: not file.full, reversed(known)))
        count = like_sized([file.cells for file in tail], _GROWTH, full_cells) if new else 0
        joining = {*new, *(file.key for file in tail[:count])}

    files, moves = [], {}
    for _, run in groupby(sources, lambda file: file.key in joining or file.key):
        first, *_ = neighbours = list(run)
        if first.key not in joining and first.key not in changed:
            files.append(first)
            moves[first.key] = first
            continue
        for rollup, members in _joined(snapshot, live, neighbours, full_cells):
            if cells := rollup.cells:
                key, data = manifest.keys.rollup_file(manifest.keys.new_checkpoints_stem(number)), rollup.encode()
                snapshot.store.put(key, data)
                steps, newest = list({cell.step: None for cell in cells}), members[-1].newest
                flags = len(cells) >= full_cells, any(member.expired for member in members)
                files.append(RollupFile(key, steps, *flags, members[-1].number, len(cells), len(data), newest))
                moves |= {member.key: files[-1] for member in members}
    return files, moves


def _joined(
    snapshot: Snapshot, live: LiveRollups, files: list[RollupFile], full_cells: int
) -> Iterator[tuple[Rollup, list[RollupFile]]]:
    joined, members = Rollup(snapshot.manifest), []
    for first in range(0, len(files), _ROLLUPS_AT_ONCE):
        some = files[first : first + _ROLLUPS_AT_ONCE]
        for file, rollup in zip(some, parallel_map(live.load_or_mend, [file.key for file in some]), strict=True):
            joined.merge(rollup.cells)
            members.append(file)
            if len(joined) >= full_cells or file is files[-1]:
                yield joined, members
                joined, members = Rollup(snapshot.manifest), []
