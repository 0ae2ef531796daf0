"""Tables that are carried from one snapshot of a run to the next, so that a refresh costs what is new."""

import threading
from collections.abc import Callable, Collection
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.internal import Snapshot

Summarize = Callable[[pa.Table], pa.Table]

_CHUNK_ROWS = 1 << 15


def changed_between(a: Snapshot, b: Snapshot) -> set[str] | None:
    """The requests that may differ between two snapshots of a run, in either order. None means all."""
    earlier, later = sorted((a, b), key=lambda each: (each.state.checkpoint_number, len(each.state.commits)))
    if earlier.state.timeline != later.state.timeline:
        return None
    if earlier.state.checkpoint is later.state.checkpoint:
        return later.changed_since(earlier)
    old, new = earlier.state.checkpoint, later.state.checkpoint
    if old is None or new is None or (changed := new.changed_since(old)) is None:
        return None
    # A child that a changed parent may have changed is unsettled, or named by a commit.
    commits = (*earlier.state.commits, *later.state.commits)
    recent = (name for item in commits for name in item.entries["request_id"].to_pylist() if name)
    return changed.union(recent, old.head.unsettled, new.head.unsettled)


class _Chunk:
    def __init__(self, rows: pa.Table, summarize: Summarize) -> None:
        self.rows = rows
        self._summarize = summarize

    @cached_property
    def summary(self) -> pa.Table:
        return self._summarize(self.rows)


class Carried:
    """A table whose rows each belong to a `request_id`. It is kept in chunks, and each is summarized only once."""

    def __init__(self, summarize: Summarize = lambda rows: rows) -> None:
        self._summarize = summarize
        self._snapshot: Snapshot | None = None
        self._chunks: list[_Chunk] = []
        self._lock = threading.Lock()

    def at(self, snapshot: Snapshot, rows_of: Callable[[Collection[str] | None], pa.Table]) -> pa.Table:
        """The chunks' summaries, end to end. `rows_of` gives this snapshot's rows of some requests, or of all."""
        with self._lock:
            changed = self._snapshot and changed_between(self._snapshot, snapshot)
            if changed is None:
                self._chunks = self._cut(rows_of(None))
            elif changed:
                self._chunks = self._joined(self._without(changed) + self._cut(rows_of(changed)))
            self._snapshot = snapshot
            return pa.concat_tables(chunk.summary for chunk in self._chunks)

    def _cut(self, rows: pa.Table) -> list[_Chunk]:
        firsts = range(0, max(len(rows), 1), _CHUNK_ROWS)
        return [_Chunk(rows.slice(first, _CHUNK_ROWS), self._summarize) for first in firsts]

    def _without(self, request_ids: set[str]) -> list[_Chunk]:
        gone, kept = pa.array(request_ids, pa.string()), []
        for chunk in self._chunks:
            hit = pc.is_in(chunk.rows["request_id"], gone)
            kept.append(_Chunk(chunk.rows.filter(pc.invert(hit)), self._summarize) if pc.any(hit).as_py() else chunk)
        return kept

    def _joined(self, chunks: list[_Chunk]) -> list[_Chunk]:
        """A chunk joins the one before it once it is half as long, so a row is copied only a few times."""
        joined: list[_Chunk] = []
        for chunk in chunks:
            while joined and len(joined[-1].rows) <= min(2 * len(chunk.rows), _CHUNK_ROWS - len(chunk.rows)):
                chunk = _Chunk(pa.concat_tables([joined.pop().rows, chunk.rows]).combine_chunks(), self._summarize)
            joined.append(chunk)
        return joined
