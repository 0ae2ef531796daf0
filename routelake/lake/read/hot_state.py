"""A catalog's state, with the entries of a hot tier laid over it.

An entry that the catalog has is the catalog's to judge, and the tier only holds a copy of its rows. One that it lacks
counts only if its commit is still to come, and would show it.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.state import CatalogState, named_requests
from routelake.lake.format import commit, keys
from routelake.lake.format.commit import Kind, among, with_column
from routelake.lake.format.deletion import Deletion
from routelake.lake.format.hot_objects import HotEntry, Place, moment_at
from routelake.lake.read.plan import UNCOMMITTED

_Identity = tuple[str, int, int | None]  # the request, `captured_at`, and a segment's `stop`

_LAST_REVISION = 2**62  # an annotation that is still to be flushed outranks all that have been
_TUPLES = ("missing", "labels", "annotations")


class HotState(CatalogState):
    """Good only for looking up the requests that it was made for."""

    def __init__(
        self, state: CatalogState, entries: list[HotEntry], usable: list[HotEntry], deletions: Collection[Deletion]
    ) -> None:
        """The `usable` are those of the `entries` that are not overdue, and whose records are there."""
        vars(self).update(state.__getstate__())
        self._base = state
        self._consulted = _named_in(usable)
        counts = Counter(map(_identity, entries))
        self._records = {_identity(entry): entry for entry in entries if entry.record and counts[_identity(entry)] == 1}
        rows = list(map(_as_committed, _pending(state, usable, deletions)))
        self._pending = pa.Table.from_pylist(rows, commit.SCHEMA) if rows else None

    def holds_for(self, later: CatalogState) -> bool:
        """Whether that state of the run would have given the same answers as this one has so far."""
        if later.checkpoint is not self._base.checkpoint or later.timeline != self._base.timeline:
            return False
        return self._consulted.isdisjoint(named_requests(later.commits[len(self._base.commits) :]))

    def unsorted_entries_of(self, request_ids: Collection[str]) -> list[pa.Table]:
        self._consulted.update(request_ids)
        tables = super().unsorted_entries_of(request_ids)
        tables = [self._with_places(pa.concat_tables(tables))] if tables else []
        if self._pending is not None:
            tables.append(self._pending.filter(among(self._pending, "request_id", request_ids)))
        return tables

    def _with_places(self, entries: pa.Table) -> pa.Table:
        """A writer's own file holds just what was appended, so the tier's record can stand in for it."""
        columns = (entries[name].to_pylist() for name in ("file", "segment_row", "start", "inherited"))
        files = []
        for identity, file, segment_row, start, inherited in zip(_identities(entries), *columns, strict=True):
            hot = self._records.get(identity)
            if hot and hot.record and file and inherited is None and keys.parse_writers_file(file):
                file = str(Place(file, segment_row, start, hot.record, hot.record_size))
            files.append(file)
        return with_column(entries, "file", pa.array(files, pa.string()))


def _named_in(entries: list[HotEntry]) -> set[str]:
    return {name for entry in entries for name in (entry.columns["request_id"], *(name for name, _ in entry.after))}


def _pending(state: CatalogState, entries: list[HotEntry], deletions: Collection[Deletion]) -> list[HotEntry]:
    """Those that are not committed yet, and that the lake will show once they are."""
    named = _named_in(entries)
    stored = set(_identities(_own_entries(state.unsorted_entries_of(named)))) if named else set()
    covered_until = state.checkpoint and state.checkpoint.head.covered_until
    seen, pending = {identity[:2] for identity in stored}, []
    for entry in sorted(entries, key=lambda entry: entry.columns["captured_at"]):
        columns, identity = entry.columns, _identity(entry)
        request_id, moment = columns["request_id"], moment_at(columns["captured_at"])
        later_deletions = (each for each in deletions if moment <= each.deleted_at)
        if (
            identity not in stored
            and not (covered_until and moment <= covered_until)  # it may have been committed, and dropped since
            and columns["attempt"] is not None  # or its writer settles that at the commit
            and columns["attempt"] <= state.attempt
            and all(tuple(earlier) in seen for earlier in entry.after)  # earlier turns' rows would win
            and not any(each.matches(request_id, columns.get("step")) for each in later_deletions)
        ):
            pending.append(entry)
            seen.add(identity[:2])
    return pending


def _as_committed(entry: HotEntry) -> dict[str, Any]:
    """With an id that sorts after all that are committed."""
    columns = entry.columns
    row = columns | {name: list(map(tuple, columns[name])) for name in _TUPLES if name in columns}
    row |= {"writer": UNCOMMITTED, "sequence": columns["captured_at"], "index": columns.get("stop", 0)}
    if entry.record is None:
        return row | {commit.REVISION: _LAST_REVISION}
    place = Place("", 0, columns["start"], entry.record, entry.record_size)
    return row | {"file": str(place), "segment_row": 0, "file_size": 0, "footer_size": 0, "footer_crc": 0}


def _own_entries(tables: list[pa.Table]) -> pa.Table:
    entries = pa.concat_tables(tables) if tables else commit.EMPTY
    return entries.filter(among(entries, "kind", [Kind.SEGMENT.value, Kind.ANNOTATION.value]))


def _identity(entry: HotEntry) -> _Identity:
    return entry.columns["request_id"], entry.columns["captured_at"], entry.columns.get("stop")


def _identities(entries: pa.Table) -> Iterable[_Identity]:
    stops = pc.coalesce(entries["whole_stop"], entries["stop"])
    columns = entries["request_id"], entries["captured_at"].cast(pa.int64()), stops
    return zip(*(column.to_pylist() for column in columns), strict=True)
