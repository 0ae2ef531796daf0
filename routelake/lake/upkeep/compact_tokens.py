"""Compaction's work on token files: small ones are joined, and those with dead or hidden rows are written again.

Entries that name the same rows begin at the same position, so the longest of them holds the others' rows.
"""

from dataclasses import dataclass, fields
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.merge import Flags, Ints, column, covered, ranges
from routelake.lake.format import commit, packing, token_file
from routelake.lake.format.token_file import NULL_AS, Layout, TokenFile, Tokens
from routelake.lake.read.ranged_fetch import Fetcher, Piece, files_of
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.shape import ModelShape
from routelake.lake.store import Store
from routelake.lake.upkeep.task_runner import TaskRunner

FILE_BYTES = 64 << 20  # of a joined file's rows in memory; a file of half that is left alone

_PLACE = [*(part.name for part in fields(TokenFile)), "segment_row"]
_NEEDED = ["request_id", "start", "stop", "num_rows", "missing", "whole_stop", *_PLACE]


@dataclass(frozen=True)
class Join:
    """One file to write."""

    partition: str
    num_files: int
    segments: Ints  # rows of the table of segments, in the new file's order


def rows_by_file(segments: pa.Table) -> dict[str, Ints]:
    """Each file's segments in the file's own order; the files in order of their first step."""
    encoded = segments["file"].combine_chunks().dictionary_encode()
    codes, names = np.asarray(encoded.indices), encoded.dictionary.to_pylist()
    order = np.lexsort((column(segments, "segment_row"), codes))
    bounds = np.searchsorted(codes[order], np.arange(len(names) + 1))
    files = {name: order[low:high] for name, (low, high) in zip(names, pairwise(bounds), strict=True)}
    steps = column(segments, "step")
    return dict(sorted(files.items(), key=lambda item: (steps[item[1]].min(), item[0])))


def stored_stretches(segments: pa.Table) -> tuple[Ints, Ints]:
    """For each stretch of stored rows, in the order of the table, the entry that holds the most of it. A segment's own
    entry goes before a reference. And for each entry, the number of its stretch.
    """
    if segments["whole_stop"].null_count == len(segments):
        return np.arange(len(segments)), np.arange(len(segments))
    files = np.asarray(segments["file"].combine_chunks().dictionary_encode().indices, np.int64)
    places = pa.array(files << 32 | column(segments, "segment_row"))
    stretch = np.asarray(places.dictionary_encode().indices, np.int64)
    order = np.lexsort((column(segments, "whole_stop"), -column(segments, "stop"), stretch))
    return order[np.flatnonzero(np.diff(stretch[order], prepend=-1))], stretch


def rewrite(snapshot: Snapshot, segments: pa.Table, joins: list[Join], number: int, run_tasks: TaskRunner) -> pa.Table:
    """Write the files of checkpoint `number`, and return the segments with their new places, in another order."""
    run_keys = snapshot.manifest.keys
    needed = segments.select(_NEEDED)
    jobs = [
        (run_keys.token_file(join.partition, run_keys.new_checkpoints_stem(number)), needed.take(join.segments))
        for join in joins
    ]
    kept = np.ones(len(segments), bool)
    parts = []
    results = run_tasks(partial(_write, snapshot.store, snapshot.manifest.shape), jobs)
    for join, (file, first_rows) in zip(joins, results, strict=True):
        kept[join.segments] = False
        moved = segments.take(join.segments)
        for name, value in vars(file).items():
            moved = commit.with_column(moved, name, pa.repeat(value, len(moved)))
        parts.append(commit.with_column(moved, "segment_row", pa.array(first_rows)))
    return pa.concat_tables([segments.filter(kept), *parts])


def routed_rows(segments: pa.Table, first_rows: Ints, size: int) -> Flags:
    """Which rows of a file have routing for any entry, going by the entries, which begin at `first_rows` in it."""
    _, hole_starts, hole_stops = ranges(segments, "missing", first_rows - column(segments, "start"))
    starts = np.concatenate([first_rows, hole_stops])
    return covered(size, starts, np.concatenate([first_rows + column(segments, "num_rows"), hole_starts]))


def _write(store: Store, shape: ModelShape, job: tuple[str, pa.Table]) -> tuple[TokenFile, Ints]:
    key, entries = job
    longest, stretch = stored_stretches(entries)
    segments = entries.take(longest)
    layout = Layout(segments["request_id"].to_pylist(), column(segments, "start"), column(segments, "stop"))
    firsts, old_rows = layout.first_rows, column(segments, "segment_row")
    tokens = Tokens.empty(int(firsts[-1]), shape)
    tokens.valid[:] = routed_rows(entries, firsts[stretch], len(tokens.valid))

    # Segments that lie side by side are fetched as one piece.
    same_file = np.asarray(pc.equal(segments["file"][1:], segments["file"][:-1]).to_numpy(), bool)
    begins = np.flatnonzero(np.concatenate([[True], ~same_file | (np.diff(old_rows - firsts[:-1]) != 0)]))
    pieces = []
    for file, (begin, end) in zip(files_of(segments.take(begins)), pairwise([*begins, len(segments)]), strict=True):
        part = tokens[firsts[begin] : firsts[end]]
        columns = {name: getattr(part, name) for name in NULL_AS}
        pieces.append(
            Piece(layout.request_ids[begin], file, int(old_rows[begin]), len(part.valid), columns, part.words.T)
        )
    Fetcher(store).fill(pieces, packing.word_columns(shape, shape.moe_layers), all_layers=True)

    data = token_file.encode_layout(layout, lambda begin, end: tokens[firsts[begin] : firsts[end]], shape)
    store.put(key, data)
    return TokenFile.describe(key, data), firsts[stretch]
