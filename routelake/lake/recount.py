"""Rollups as a snapshot sees them.

A stored rollup counts its commit's rows as they were written. Since then some may have been deleted or hidden by
another segment, and a turn's last token may have turned out to be a response. Only those rows are read again.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from routelake.lake import packing
from routelake.lake.catalog import of_kind
from routelake.lake.commit import Kind
from routelake.lake.fetch import Piece, files_of
from routelake.lake.merge import Flags, Merged, merge
from routelake.lake.packing import PackedRows
from routelake.lake.rollup import Rollup, Stretch
from routelake.lake.snapshot import Snapshot


@dataclass(frozen=True)
class _Change:
    """Rows to take out of a rollup."""

    segment: int  # a row of the table that it came with
    start: int
    stop: int
    sampled: bool  # as they were counted
    returns: bool  # they go back in, as a response


class LiveRollups:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        live, deleted = snapshot.merged, merge(of_kind(snapshot.state.deleted, Kind.SEGMENT))
        spans = live.spans
        counted = live.segments.select(["rollup_file", "step"]).take(spans.segment[spans.wins & spans.routed])
        self.steps: pa.Table = counted.group_by(["rollup_file", "step"], use_threads=False).aggregate([])
        """Each rollup file that still counts anything, with each of its steps."""
        self._changes = [
            (live.segments, _changes(live, ~spans.wins | (spans.response != spans.sampled), spans.wins)),
            (deleted.segments, _changes(deleted, deleted.spans.routed, np.zeros_like(deleted.spans.wins))),
        ]

    def read(self, key: str) -> bytes:
        """The rollup file: as stored, or corrected."""
        store, manifest = self._snapshot.store, self._snapshot.manifest
        data = store.get(key)
        changes = [(segments, by_file[key]) for segments, by_file in self._changes if key in by_file]
        if not changes:
            return data
        rollup = Rollup(manifest).load(data, store.locate(key))
        for segments, of_file in changes:
            stretches = self._fetch(segments, of_file)
            rollup.add(stretches, sign=-1)
            rollup.add(
                replace(s, prompt_rows=0) for s, change in zip(stretches, of_file, strict=True) if change.returns
            )
        return rollup.encode()

    def _fetch(self, segments: pa.Table, changes: list[_Change]) -> list[Stretch]:
        shape = self._snapshot.manifest.shape
        columns = packing.word_columns(shape, shape.moe_layers)
        segments = segments.take([change.segment for change in changes])
        names = ["request_id", "start", "segment_row", "cached_tokens", "step", "labels", "source", "captured_at"]
        pieces, stretches = [], []
        for change, file, segment in zip(changes, files_of(segments), segments.select(names).to_pylist(), strict=True):
            size = change.stop - change.start
            words, versions = np.empty((len(columns), size), np.int64), np.empty(size, np.int64)
            row = segment["segment_row"] + change.start - segment["start"]
            pieces.append(Piece(segment["request_id"], file, row, size, {"policy_version": versions}, words.T))
            stretch = Stretch(
                PackedRows(words, np.ones(size, bool)),
                versions,
                prompt_rows=0 if change.sampled else size,
                cached_rows=segment["cached_tokens"] - change.start,
                **{name: segment[name] for name in ("step", "labels", "source", "captured_at")},
            )
            stretches.append(stretch)
        self._snapshot.fetcher.fill(pieces, columns)
        return stretches


def _changes(merged: Merged, changed: Flags, returns: Flags) -> dict[str, list[_Change]]:
    spans = merged.spans
    chosen = changed & spans.routed
    files = merged.segments["rollup_file"].take(spans.segment[chosen]).to_pylist()
    parts = (values[chosen].tolist() for values in (spans.segment, spans.start, spans.stop, spans.sampled, returns))
    by_file = defaultdict(list)
    for file, change in zip(files, map(_Change, *parts), strict=True):
        by_file[file].append(change)
    return dict(by_file)
