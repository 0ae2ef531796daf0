"""Rollups as a snapshot sees them.

A stored rollup counts rows as they were written. Since then some may have been deleted or hidden by another segment,
and a turn's last token may have turned out to be a response. Only those rows are read again.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.catalog.merge import Flags, Merged, merge
from routelake.lake.format import checksum, packing
from routelake.lake.format.commit import ID_COLUMNS, Kind, among, of_kind
from routelake.lake.format.packing import PackedRows
from routelake.lake.format.rollup import SCHEMA, Rollup, Stretch
from routelake.lake.read.ranged_fetch import Piece, files_of
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError
from routelake.lake.store.files import FolderStore
from routelake.lake.threads import cached_property

logger = logging.getLogger("routelake")

_STEPS = pa.schema([("rollup_file", pa.string()), ("step", pa.int64())])
_FETCH_BYTES = 64 << 20  # of rows in memory at a time


@dataclass(frozen=True)
class Rows:
    """Routed positions of one segment, and the phase under which to count them."""

    segment: int
    start: int
    stop: int
    response: bool


def rows_by(column: str, merged: Merged, chosen: Flags, response: Flags) -> dict[str, list[Rows]]:
    """The chosen spans that have routing, by their segment's value in `column`."""
    spans = merged.spans
    chosen = chosen & spans.routed
    files = merged.segments[column].take(spans.segment[chosen]).to_pylist()
    parts = (values[chosen].tolist() for values in (spans.segment, spans.start, spans.stop, response))
    by_file = defaultdict(list)
    for file, rows in zip(files, map(Rows, *parts), strict=True):
        by_file[file].append(rows)
    return dict(by_file)


def stretch_of(rows: Rows, segment: dict[str, Any], words: packing.Words, versions: Any) -> Stretch:
    size = rows.stop - rows.start
    return Stretch(
        PackedRows(words, np.ones(size, bool)),
        versions,
        prompt_rows=0 if rows.response else size,
        cached_rows=segment["cached_tokens"] - rows.start,
        **{name: segment[name] for name in ("step", "labels", "source", "captured_at", "attempt")},
    )


def describe(segments: pa.Table) -> list[dict[str, Any]]:
    """What `stretch_of` and a fetch need to know of each segment."""
    names = ["request_id", "start", "segment_row", "cached_tokens", "step", "labels", "source", "captured_at"]
    return list(segments.select([*names, "attempt"]).to_pylist())


class LiveRollups:
    """The requests in `spared` are left as they were written, for a compaction that leaves their overlaps."""

    def __init__(self, snapshot: Snapshot, spared: Collection[str] = ()) -> None:
        self._snapshot = snapshot
        self._spared = spared
        state = snapshot.state
        live = snapshot.merged_unsettled
        deleted = merge(of_kind(state.unsettled.deleted, Kind.SEGMENT))
        spans, resolved = live.spans, self._resolved(live)
        rephased = resolved & spans.wins & (spans.response != spans.sampled)
        self._changes = [
            (live, rows_by("rollup_file", live, (resolved & ~spans.wins) | rephased, spans.sampled), -1),
            (live, rows_by("rollup_file", live, rephased, spans.response), 1),
            (deleted, rows_by("rollup_file", deleted, deleted.spans.routed, deleted.spans.sampled), -1),
        ]
        checkpointed = state.checkpoint.head.rollups if state.checkpoint else []
        self._expired = {file.key for file in checkpointed if file.expired}
        counted = live.segments.select(_STEPS.names).take(
            np.unique(spans.segment[(spans.wins | ~resolved) & spans.routed])
        )
        pairs = [(file.key, step) for file in checkpointed for step in file.steps]
        pairs += zip(*counted.to_pydict().values(), strict=True)
        self.steps: pa.Table = pa.Table.from_pylist(
            [dict(zip(_STEPS.names, pair, strict=True)) for pair in dict.fromkeys(pairs)], _STEPS
        )
        """Each rollup file that may still count anything, with each of its steps."""

    def is_stale(self, key: str) -> bool:
        return any(key in by_file for _, by_file, _ in self._changes)

    def corrections(self, key: str) -> frozenset[tuple[Any, ...]]:
        """Where two snapshots of a run have equal corrections, `read` gives equal counts."""
        return frozenset(
            (sign, ids[rows.segment], rows.start, rows.stop, rows.response)
            for (_, by_file, sign), ids in zip(self._changes, self._segment_ids, strict=True)
            for rows in by_file.get(key, ())
        )

    @cached_property
    def _segment_ids(self) -> list[dict[int, tuple[Any, ...]]]:
        """For each kind of change, the permanent ids of its segments."""
        found = []
        for merged, by_file, _ in self._changes:
            numbers = [rows.segment for each in by_file.values() for rows in each]
            ids = merged.segments.select(ID_COLUMNS).take(np.array(numbers, np.int64)).to_pydict().values()
            found.append(dict(zip(numbers, zip(*ids, strict=True), strict=True)))
        return found

    def read(self, key: str) -> bytes:
        """The rollup file for DuckDB, which checks nothing: as stored if its checksum vouches for it, or made anew."""
        as_stored = not self.is_stale(key) and self._snapshot.manifest.version.rollup.names == SCHEMA.names
        return (as_stored and self.intact(key)) or self.load(key).encode(stored=False)

    def intact(self, key: str) -> bytes | None:
        """The stored file, unless it is lost or has no checksum that it passes."""
        with suppress(FormatError, MissingObjectError):
            if checksum.is_present(data := self._snapshot.store.get(key)):
                return checksum.checked(data, key)
        return None

    def load(self, key: str) -> Rollup:
        try:
            rollup = self._stored(key)
            for merged, by_file, sign in self._changes:
                for stretches in self._fetch(merged, by_file.get(key, [])):
                    rollup.add(stretches, sign)
            return rollup
        except (FormatError, MissingObjectError):
            if key in self._expired:
                raise
            return self._count_again(key)  # the way out after damage: it needs neither the rollup nor deleted rows

    def load_or_mend(self, key: str) -> Rollup:
        """For compaction, which must go on even where a rollup counts expired rows, and so cannot be counted again."""
        try:
            return self.load(key)
        except (FormatError, MissingObjectError):
            if key not in self._expired:
                raise
        try:
            rollup = self._stored(key)
        except (FormatError, MissingObjectError) as error:
            logger.warning("expert_load loses counts of steps that retention has dropped: %s", error)
            return self._count_again(key)
        for merged, by_file, sign in self._changes:
            for rows in by_file.get(key, []):
                try:
                    [stretches, *_] = self._fetch(merged, [rows])
                except FormatError as error:
                    if merged is self._snapshot.merged_unsettled:
                        raise
                    logger.warning("the counts of a deleted request stay in expert_load: %s", error)
                else:
                    rollup.add(stretches, sign)
        return rollup

    def _stored(self, key: str) -> Rollup:
        store = self._snapshot.store
        return Rollup(self._snapshot.manifest).load(store.get(key), store.locate(key))

    def _count_again(self, key: str) -> Rollup:
        merged, rollup = self._snapshot.merged, Rollup(self._snapshot.manifest)
        spans, resolved = merged.spans, self._resolved(merged)
        ours = among(merged.segments, "rollup_file", [key])[spans.segment]
        response = np.where(resolved, spans.response, spans.sampled)
        wanted = rows_by("rollup_file", merged, ours & (spans.wins | ~resolved), response).get(key, [])
        for stretches in self._fetch(merged, wanted):
            rollup.add(stretches)
        return rollup

    def _resolved(self, merged: Merged) -> Flags:
        return ~among(merged.segments, "request_id", self._spared)[merged.spans.segment]

    def _fetch(self, merged: Merged, wanted: list[Rows]) -> Iterator[list[Stretch]]:
        if not wanted:
            return
        shape = self._snapshot.manifest.shape
        columns = packing.word_columns(shape, shape.moe_layers)
        segments = merged.segments.take([rows.segment for rows in wanted])
        places = zip(wanted, files_of(segments), describe(segments), strict=True)
        pieces, stretches, nbytes = [], [], 0
        for rows, file, segment in sorted(places, key=lambda place: (place[1].file, place[2]["segment_row"])):
            size = rows.stop - rows.start
            words, versions = np.empty((len(columns), size), np.int64), np.empty(size, np.int64)
            row = segment["segment_row"] + rows.start - segment["start"]
            pieces.append(Piece(segment["request_id"], file, row, size, {"policy_version": versions}, words.T))
            stretches.append(stretch_of(rows, segment, words, versions))
            nbytes += words.nbytes
            if nbytes >= _FETCH_BYTES:
                self._fill(pieces, columns)
                yield stretches
                pieces, stretches, nbytes = [], [], 0
        self._fill(pieces, columns)
        yield stretches

    def _fill(self, pieces: list[Piece], columns: list[str]) -> None:
        """Callers work on several rollups at once. With no network to wait for, more threads only fight for the GIL."""
        local = isinstance(self._snapshot.store, FolderStore)
        for _, together in groupby(pieces, lambda piece: local and piece.file):
            self._snapshot.fetcher.fill(together, columns)
