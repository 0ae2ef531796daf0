"""Which token files compaction writes again. Upkeep joins only files of like size, so a row moves twice at most."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from routelake.lake.format import keys, packing
from routelake.lake.format.checkpoint import Cursor
from routelake.lake.format.ledger import Mark, numbers
from routelake.lake.format.manifest import Manifest
from routelake.lake.upkeep import compact_tokens

WRITERS_FILES = 4  # of a partition, that are worth a join
_WRITERS_SHARE = 0.25  # of `small`. A full batch's files are larger, and no one process could move them all again.
GROWTH = 32  # a joined file is joined again only for one that is so many times as large, or full
_LEAST_LIVE = 0.25  # a file with less in use is written again, which adds a third at most to the bytes written
_FILES_IN_LIMIT = 16  # of each partition, under a limit of size: a file's space comes back only with its last request


@dataclass(frozen=True)
class FileInfo:
    key: str
    size: int  # in the store
    live: float  # the share of it that is in use
    memory: float  # of the rows that are in use
    segments: int
    mark: int


def live_shares(files: pa.Table) -> NDArray[np.float64]:
    return np.asarray(np.minimum(numbers(files, "rows") / np.maximum(numbers(files, "written"), 1), 1))


def is_held(key: str, cursors: Mapping[str, Cursor]) -> bool:
    """Whether its writer may yet refer to the file as it is."""
    place = keys.parse_writers_file(key)
    return place is not None and cursors.get(place[0], Cursor()).holds(place[1])


def like_sized(sizes: Sequence[float], growth: float, full: float) -> int:
    """How many of the first to merge: the most that together are full, or `growth` times the largest."""
    total, largest = np.cumsum(sizes), np.maximum.accumulate(sizes)
    return int(np.flatnonzero((total >= growth * largest) | (total >= full)).max(initial=-1)) + 1


def plan_joins(
    files: pa.Table,
    manifest: Manifest,
    cursors: Mapping[str, Cursor],
    thorough: bool,
    finished: bool,
    room: float | None,
    damaged: Collection[str],
) -> list[list[FileInfo]]:
    """The sets of files that become one each. `files` is a ledger's, and `room` the bytes that they may take."""
    sizes, shares, marks = numbers(files, "file_size"), live_shares(files), numbers(files, "mark")
    shape = manifest.shape
    row_bytes = 8 * shape.num_moe_layers * packing.words_per_layer(shape) + 17
    memory, segments = (
        np.minimum(numbers(files, "extent"), numbers(files, "rows")) * row_bytes,
        numbers(files, "segments"),
    )
    small = compact_tokens.FILE_BYTES / (2 if thorough else 8)
    rows = np.flatnonzero((segments > 0) & ((memory < small) | (marks > 0)))
    rows = rows[np.argsort(numbers(files, "step")[rows], kind="stable")]
    columns = (values[rows].tolist() for values in (sizes, shares, memory, segments, marks))
    infos = map(FileInfo, files["file"].take(rows).to_pylist(), *columns)
    free = [file for file in infos if file.key not in damaged and not is_held(file.key, cursors)]
    partitions = defaultdict(list)
    for file in sorted(free, key=lambda file: keys.partition_of(file.key)):
        partitions[keys.partition_of(file.key)].append(file)

    stale = {
        file
        for file in free
        if file.mark == Mark.STALE_ROWS or (file.mark > 0 and (thorough or file.live < _LEAST_LIVE))
    }
    full = float(compact_tokens.FILE_BYTES)
    if room is not None and sizes.sum():
        excess = sizes[segments > 0].sum() - room - sum(file.size * (1 - file.live) for file in stale)
        for file in sorted(set(free) - stale, key=lambda file: file.live):
            if excess > 0 and file.live < 1:
                stale.add(file)
                excess -= file.size * (1 - file.live)
        in_memory = (numbers(files, "extent") * row_bytes).sum() / sizes.sum()
        buckets = len({keys.partition_of(key) for key in files["file"].to_pylist()})
        full = min(full, max(room, 0) * in_memory / (_FILES_IN_LIMIT * buckets))
        small *= full / compact_tokens.FILE_BYTES

    writers = {file for file in free if keys.parse_writers_file(file.key)}
    fresh = {file for file in writers if file.memory < small * (1 if thorough else _WRITERS_SHARE)}
    due = {name for name, members in partitions.items() if len(fresh.intersection(members)) >= WRITERS_FILES}
    if thorough or finished or (due and manifest.partitioning == "bucket"):  # one search of the catalog serves all
        due = set(partitions)

    joins = []
    for name, members in partitions.items():
        joined = sorted((file for file in members if file not in writers and file.memory < small), key=_memory)
        count = len(joined) if thorough or finished else like_sized(list(map(_memory, joined)), GROWTH, full)
        chosen = stale.intersection(members).union(joined[:count], fresh.intersection(members if name in due else ()))
        joins += _bins([file for file in members if file in chosen], full)
    return [join for join in joins if len(join) > 1 or join[0] in stale]


def _memory(file: FileInfo) -> float:
    return file.memory


def _bins(files: list[FileInfo], full: float) -> list[list[FileInfo]]:
    bins: list[list[FileInfo]] = []
    filled = 0.0
    for file in files:
        if not bins or filled + file.memory > full:
            bins.append([])
            filled = 0
        bins[-1].append(file)
        filled += file.memory
    return bins
