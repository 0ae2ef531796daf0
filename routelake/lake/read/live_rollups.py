"""Rollups as a snapshot sees them.

A stored rollup counts rows as they were written. Since then some may have been deleted or hidden by another segment,
and a turn's last token may have turned out to be a response. Only those rows are read again, and the rows that unbound
children inherit, which no stored rollup counts. Cells that a rewind has superseded are left out, with no read.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from routelake.errors import FormatError
from routelake.lake.catalog.inheritance import (
    UNCOUNTED,
    EntryId,
    inherit,
    is_inherited_by,
    is_uncounted,
    with_inherited,
)
from routelake.lake.catalog.merge import Flags, Merged, column, merge
from routelake.lake.format import checksum, packing, parquet
from routelake.lake.format.commit import EMPTY, ID_COLUMNS, Kind, among, of_kind
from routelake.lake.format.packing import PackedRows
from routelake.lake.format.rollup import SCHEMA, Rollup, Stretch
from routelake.lake.format.timeline import Timeline
from routelake.lake.read.ranged_fetch import Piece, files_of
from routelake.lake.read.snapshot import Snapshot
from routelake.lake.store import MissingObjectError
from routelake.lake.store.files import FolderStore
from routelake.lake.threads import cached_property

logger = logging.getLogger("routelake")

_STEPS = pa.schema([("rollup_file", pa.string()), ("step", pa.int64())])
_NEWEST_COLUMN = SCHEMA.names[-1].encode()  # a footer, which holds no user's text, names it if the file has all columns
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


class _Change(NamedTuple):
    merged: Merged
    by_file: dict[str, list[Rows]]
    sign: int
    is_shown: bool = True  # or it is to superseded cells, which only compaction needs


def _change(merged: Merged, chosen: Flags, response: Flags, sign: int, is_shown: bool = True) -> _Change:
    return _Change(merged, rows_by("rollup_file", merged, chosen, response), sign, is_shown)


def _joined_and_lone(snapshot: Snapshot) -> tuple[Merged, pa.Table]:
    """The live, unsettled requests that have several segments or a parent. Also the others' rollups and steps.

    Those count as they were written, so they need no merge.
    """
    entries = snapshot.state.unsettled.live
    rows = np.flatnonzero(among(entries, "kind", [Kind.SEGMENT.value]))
    segments = entries.select(["request_id", "parent", *_STEPS.names]).take(rows)
    request = np.asarray(segments["request_id"].combine_chunks().dictionary_encode().indices)
    has_parent = np.asarray(segments["parent"].is_valid().to_numpy(), bool)
    is_joined = (np.bincount(request)[request] > 1) | has_parent
    inherited = [snapshot.inheritance.references] if has_parent.any() else []
    lone = segments.select(_STEPS.names).filter(~is_joined)
    joined = pa.concat_tables([entries.take(rows[is_joined]) if is_joined.any() else EMPTY, *inherited])
    return merge(joined), lone.filter(lone["rollup_file"].is_valid())


class LiveRollups:
    """For queries, and for compaction.

    Compaction leaves the overlaps of the requests in `spared`, and the children in `waiting` unbound. So those are
    counted as they were written.
    """

    def __init__(self, snapshot: Snapshot, spared: Collection[str] = (), waiting: Set[EntryId] = frozenset()) -> None:
        self._snapshot = snapshot
        self._spared, self._waiting = spared, waiting
        state = snapshot.state
        live, lone = _joined_and_lone(snapshot)
        self._joined = live
        deleted = merge(state.unsettled.deleted)
        spans, resolved = live.spans, self._resolved(live)
        rephased = resolved & spans.wins & (spans.response != spans.sampled)
        stored = ~is_uncounted(live.segments)[spans.segment]
        counts, response = self._as_counted(live)
        shown = state.timeline.holds(*(column(deleted.segments, name) for name in ("attempt", "step")))
        shown = shown[deleted.spans.segment]
        self._changes = [
            _change(live, stored & (~counts | rephased), spans.sampled, -1),
            _change(live, np.where(stored, rephased, counts), response, 1),
            _change(deleted, shown, deleted.spans.sampled, -1),
            _change(deleted, ~shown, deleted.spans.sampled, -1, is_shown=False),
        ]
        if len(inherited := inherit(state, of_kind(state.unsettled.superseded, Kind.SEGMENT)).references):
            bound = merge(inherited.filter(~is_inherited_by(inherited, waiting)))
            self._changes.append(_change(bound, bound.spans.routed, bound.spans.sampled, 1, is_shown=False))
        checkpointed = state.checkpoint.head.rollups if state.checkpoint else []
        self._expired = {file.key for file in checkpointed if file.expired}
        counted = live.segments.select(_STEPS.names).take(
            np.flatnonzero(np.bincount(spans.segment[counts & spans.routed]))
        )
        pairs = [(file.key, step) for file in checkpointed for step in file.steps]
        distinct = pa.concat_tables([counted, lone]).group_by(_STEPS.names, use_threads=False).aggregate([])
        pairs += zip(*distinct.to_pydict().values(), strict=True)
        self.steps: pa.Table = pa.Table.from_pylist(
            [dict(zip(_STEPS.names, pair, strict=True)) for pair in dict.fromkeys(pairs)], _STEPS
        )
        """Each rollup file that may still count anything, with each of its steps. Some of them may be empty."""

    def is_stale(self, key: str) -> bool:
        return any(key in change.by_file for change in self._changes)

    def corrections(self, key: str) -> frozenset[tuple[Any, ...]]:
        """Where two snapshots of a run have equal corrections, `read` gives equal counts."""
        timeline = self._snapshot.state.timeline
        return frozenset(
            (change.sign, ids[rows.segment], rows.start, rows.stop, rows.response)
            for change, ids in zip(self._changes, self._segment_ids, strict=True)
            for rows in change.by_file.get(key, ())
        ).union([(timeline,)] if timeline != Timeline() else [])

    @cached_property
    def _segment_ids(self) -> list[dict[int, tuple[Any, ...]]]:
        """For each kind of change, the permanent ids of its segments, and where inherited rows lie."""
        found = []
        for merged, by_file, *_ in self._changes:
            numbers = [rows.segment for each in by_file.values() for rows in each]
            names = [*ID_COLUMNS, *(["file", "segment_row"] if is_uncounted(merged.segments).any() else [])]
            ids = merged.segments.select(names).take(np.array(numbers, np.int64)).to_pydict().values()
            found.append(dict(zip(numbers, zip(*ids, strict=True), strict=True)))
        return found

    def read(self, key: str) -> bytes:
        """The rollup file for DuckDB, which checks nothing: as stored if its checksum vouches for it, or made anew."""
        is_stale = any(key in change.by_file for change in self._changes if change.is_shown)
        if not is_stale and (data := self.intact(key)) and self._serves_as_it_is(data):
            return data
        return self.load(key).encode(stored=False)

    def _serves_as_it_is(self, data: bytes) -> bool:
        timeline = self._snapshot.state.timeline
        if _NEWEST_COLUMN not in data[checksum.footer_start(data) :]:
            return False
        if timeline == Timeline():
            return True
        file, columns = parquet.open_columns(data, ["attempt", "step"])
        cells = file.read_all(columns, use_threads=False)
        return bool(timeline.holds(column(cells, "attempt"), column(cells, "step")).all())

    def intact(self, key: str) -> bytes | None:
        """The stored file, unless it is lost or has no checksum that it passes."""
        with suppress(FormatError, MissingObjectError):
            if checksum.is_present(data := self._snapshot.store.get(key)):
                return checksum.checked(data, key)
        return None

    def load(self, key: str) -> Rollup:
        """Without the cells that a rewind has superseded."""
        rollup = self._corrected(key, [change for change in self._changes if change.is_shown])
        if (timeline := self._snapshot.state.timeline) == Timeline() or not (cells := rollup.cells):
            return rollup
        held = timeline.holds(*np.array([(cell.attempt, -1 if cell.step is None else cell.step) for cell in cells]).T)
        return Rollup(self._snapshot.manifest).merge(dict(compress(cells.items(), held)))

    def _corrected(self, key: str, changes: list[_Change]) -> Rollup:
        try:
            rollup = self._stored(key)
            for merged, by_file, sign, _ in changes:
                for stretches in self._fetch(merged, by_file.get(key, [])):
                    rollup.add(stretches, sign)
            return rollup
        except (FormatError, MissingObjectError):
            if key in self._expired:
                raise
            return self._count_again(key)  # the way out after damage: it needs neither the rollup nor deleted rows

    def load_or_mend(self, key: str) -> Rollup:
        """For compaction, which keeps superseded cells.

        It must go on even where a rollup counts expired rows, and so cannot be counted again.
        """
        try:
            return self._corrected(key, self._changes)
        except (FormatError, MissingObjectError):
            if key not in self._expired:
                raise
        try:
            rollup = self._stored(key)
        except (FormatError, MissingObjectError) as error:
            logger.warning("expert_load loses counts of steps that retention has dropped: %s", error)
            return self._count_again(key)
        for merged, by_file, sign, _ in self._changes:
            for rows in by_file.get(key, []):
                try:
                    [stretches, *_] = self._fetch(merged, [rows])
                except FormatError as error:
                    if merged is self._joined:
                        raise
                    logger.warning("the counts of a deleted request stay in expert_load: %s", error)
                else:
                    rollup.add(stretches, sign)
        return rollup

    def _stored(self, key: str) -> Rollup:
        store, empty = self._snapshot.store, Rollup(self._snapshot.manifest)
        return empty if key.startswith(UNCOUNTED) else empty.load(store.get(key), store.locate(key))

    def _count_again(self, key: str) -> Rollup:
        state, live, rollup = self._snapshot.state, self._snapshot.merged, Rollup(self._snapshot.manifest)
        superseded = with_inherited(state, of_kind(state.everything.superseded, Kind.SEGMENT))
        superseded = superseded.filter(among(superseded, "rollup_file", [key]) & ~self._stay_uncounted(superseded))
        past = merge(superseded)
        for merged, counts, response in (
            (live, *self._as_counted(live)),
            (past, past.spans.routed, past.spans.sampled),
        ):
            ours = among(merged.segments, "rollup_file", [key])[merged.spans.segment]
            for stretches in self._fetch(merged, rows_by("rollup_file", merged, ours & counts, response).get(key, [])):
                rollup.add(stretches)
        return rollup

    def _as_counted(self, merged: Merged) -> tuple[Flags, Flags]:
        """Which spans count once the corrections are made, and whether as a response."""
        spans, resolved = merged.spans, self._resolved(merged)
        counts = (spans.wins | ~resolved) & ~self._stay_uncounted(merged.segments)[spans.segment]
        return counts, np.where(resolved, spans.response, spans.sampled)

    def _stay_uncounted(self, segments: pa.Table) -> Flags:
        return is_inherited_by(segments, self._waiting)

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
