"""What a child takes from its parent: the parent's entries, cut at the child's start, as references of its own.

A child is *unbound* until compaction has written those down. Until then each snapshot works them out again, so
the parent may come from any writer, and later. A delete of the parent leaves `inherit` entries, which say what it was.
"""

from collections.abc import Collection, Iterable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.liveness import sort_out
from routelake.lake.catalog.merge import Flags, column, in_precedence, whole_stops
from routelake.lake.catalog.state import CatalogState
from routelake.lake.format import commit, parquet
from routelake.lake.format.commit import ID_COLUMNS, TARGET_COLUMNS, Kind, of_kind, with_column
from routelake.lake.format.timeline import Timeline
from routelake.lake.format.versions import RANGES

UNCOUNTED = "inherited/"  # begins the `rollup_file` of an unbound child's references, which no stored rollup counts

# A reference takes these from the parent's entry, and all else from the child's.
_FROM_PARENT = [
    *("start", "stop", "num_rows", "missing", "missing_reason", "prefix_crc", "prompt_tokens", "responses"),
    *("file", "file_size", "footer_size", "footer_crc", "segment_row", "hides_logprobs"),
]

EntryId = tuple[str, int, int]


class _Entry(NamedTuple):
    row: int
    id: EntryId
    deleted: bool
    request_id: str
    start: int
    num_rows: int
    parent: str | None
    inherited: int | None
    attempt: int
    step: int
    captured_at: int


class Child(NamedTuple):
    """The segment that inherits for an unbound child. Namesakes of other attempts have their own."""

    id: EntryId
    request_id: str
    ancestors: set[str]  # also a parent that is not there
    needs: set[EntryId]  # the entries that hold its rows, and those that lead to them. Empty if it has found none.
    bereft: bool  # some of those are deleted
    short: bool  # a row before its start is lacking


class Inheritance(NamedTuple):
    """Of the unbound children among some segments."""

    references: pa.Table
    children: list[Child]


def inherit(state: CatalogState, segments: pa.Table) -> Inheritance:
    """`segments` has all segments of its requests that one view shows, or all that are superseded."""
    if not len(candidates := _may_be_unbound(segments)):
        return Inheritance(commit.EMPTY, [])
    family = _Family(state, candidates["request_id"].to_pylist())
    children, references = [], []
    for child in family.unbound(set(ids_of(candidates))):
        sources, heirs = family.sources(child)
        needed = [*(source for source, _ in sources), *heirs[1:]] if sources else []
        ancestors, is_short = {heir.parent for heir in heirs if heir.parent}, _reach(sources) < child.start
        needs, is_bereft = {entry.id for entry in needed}, any(entry.deleted for entry in needed)
        children.append(Child(child.id, child.request_id, ancestors, needs, is_bereft, is_short))
        references += [(child.row, source.row, stop, rank) for rank, (source, stop) in enumerate(sources)]
    table = _references(family.table(), *np.array(references, np.int64).T) if references else commit.EMPTY
    return Inheritance(table, children)


def with_inherited(state: CatalogState, segments: pa.Table) -> pa.Table:
    references = inherit(state, segments).references
    return pa.concat_tables([segments, references]) if len(references) else segments


def bequests(state: CatalogState, doomed: pa.Table) -> list[dict[str, Any]]:
    """The `inherit` entries that must be in the commit which deletes these entries."""
    segments = pa.concat_tables(of_kind(entries, Kind.SEGMENT) for entries in state.unsettled)
    candidates = _may_be_unbound(segments)
    candidates = candidates.filter(commit.among(candidates, "parent", doomed["request_id"].combine_chunks()))
    if not len(candidates):
        return []
    family, gone = _Family(state, candidates["request_id"].to_pylist()), set(ids_of(doomed))
    wanted, entries = set(ids_of(candidates)), []
    for child in family.entries(wanted):  # deleted ones too, since their own children may draw on them
        targets = {source.id for source in family.parents_entries(child)}
        if not family.has_bequest(child) and not gone.isdisjoint(targets):
            whose = {"kind": Kind.INHERIT, "request_id": child.request_id, "captured_at": child.captured_at}
            entries += [whose | dict(zip(TARGET_COLUMNS, target, strict=True)) for target in sorted(targets)]
    return entries


def links(entries: pa.Table) -> Iterable[tuple[str, str]]:
    """(parent, child) for each of these entries that names a parent."""
    if entries["parent"].null_count == len(entries):
        return ()
    named = entries.select(["parent", "request_id"]).drop_null()
    return zip(*named.to_pydict().values(), strict=True)


def is_uncounted(segments: pa.Table) -> Flags:
    """Which are references that only this snapshot has worked out."""
    if segments["inherited"].null_count == len(segments):
        return np.zeros(len(segments), bool)
    return parquet.filled(pc.starts_with(segments["rollup_file"], UNCOUNTED), False)


def is_inherited_by(segments: pa.Table, children: Set[EntryId]) -> Flags:
    """Which are such references, of one of these children."""
    flags = is_uncounted(segments).copy() if children else np.zeros(len(segments), bool)
    flags[flags] = [each in children for each in ids_of(segments.select(ID_COLUMNS).filter(flags))]
    return flags


def _may_be_unbound(segments: pa.Table) -> pa.Table:
    """What tells apart the segments that name a parent, begin past 0, and have no inherited references beside them."""
    if segments["parent"].null_count == len(segments):
        return commit.EMPTY
    named = segments.select(["request_id", "parent", "start", "inherited", *ID_COLUMNS])
    named = named.filter(named["parent"].is_valid())
    is_reference = column(named, "inherited") >= 0
    own = named.filter(~is_reference & (column(named, "start") > 0))
    if not is_reference.any():
        return own
    return own.join(named.filter(is_reference).select(ID_COLUMNS), ID_COLUMNS, join_type="left anti", use_threads=False)


def ids_of(entries: pa.Table, columns: list[str] = ID_COLUMNS) -> Iterator[EntryId]:
    return zip(*(entries[name].to_pylist() for name in columns), strict=True)


class _Family:
    """All stored segments of some children and their ancestors, whether live, superseded or deleted."""

    def __init__(self, state: CatalogState, children: Collection[str]) -> None:
        self._timeline = state.timeline
        self._tables: list[pa.Table] = []
        self._num_rows = 0
        self._segments: dict[str, list[_Entry]] = {}  # by request, in order of precedence
        self._bequests: dict[tuple[str, int], set[EntryId]] = {}  # by the child's request and `captured_at`
        self._seen: dict[tuple[str, int], list[_Entry]] = {}
        wanted = set(children)
        while wanted:
            self._load(state, wanted)
            parents = {entry.parent for name in wanted for entry in _lacking_references(self._segments[name])}
            wanted = {parent for parent in parents if parent is not None and parent not in self._segments}

    def table(self) -> pa.Table:
        return pa.concat_tables(self._tables).combine_chunks()

    def entries(self, ids: Collection[EntryId]) -> list[_Entry]:
        return [entry for each in self._segments.values() for entry in _lacking_references(each) if entry.id in ids]

    def unbound(self, ids: Collection[EntryId]) -> list[_Entry]:
        """Those of these segments that inherit for their request."""
        return [entry for entry in self.entries(ids) if entry is _heir(self._as_of(entry.request_id, entry.attempt))]

    def has_bequest(self, child: _Entry) -> bool:
        return (child.request_id, child.captured_at) in self._bequests

    def parents_entries(self, child: _Entry) -> list[_Entry]:
        assert child.parent is not None
        if targets := self._bequests.get((child.request_id, child.captured_at)):
            return [entry for entry in self._segments[child.parent] if entry.id in targets]
        return self._as_of(child.parent, child.attempt)

    def sources(self, child: _Entry) -> tuple[list[tuple[_Entry, int]], list[_Entry]]:
        """The entries that it draws on, each with where to cut it, in order of precedence.

        Also the chain of those that name the next ancestor, from the child itself on.
        """
        before: list[tuple[_Entry, int]] = []
        after: list[list[tuple[_Entry, int]]] = []
        stop, heirs = child.start, {child.row: child}
        while True:
            entries = self.parents_entries(child)
            heir = _heir(entries)
            if heir is None or heir.row in heirs:  # the end of the chain, or of a circle
                before += [(entry, stop) for entry in entries if entry.start < stop]
                break
            split = entries.index(heir)  # its own inherited references stand just before it
            before += [(entry, stop) for entry in entries[:split] if entry.start < stop]
            after.append([(entry, stop) for entry in entries[split:] if entry.start < stop])
            child, stop = heir, min(stop, heir.start)
            heirs[heir.row] = heir
        return before + [source for each in reversed(after) for source in each], list(heirs.values())

    def _as_of(self, request_id: str, attempt: int) -> list[_Entry]:
        """The request as that attempt left it. So a rewind neither takes a child's parent nor gives it a namesake."""
        if (request_id, attempt) not in self._seen:
            entries = [entry for entry in self._segments[request_id] if not entry.deleted and entry.attempt <= attempt]
            if attempt and entries:
                held = self._timeline.until(attempt).holds(*np.array([(e.attempt, e.step) for e in entries]).T)
                entries = [entry for entry, is_held in zip(entries, held, strict=True) if is_held]
            self._seen[request_id, attempt] = entries
        return self._seen[request_id, attempt]

    def _load(self, state: CatalogState, request_ids: set[str]) -> None:
        self._segments |= {request_id: [] for request_id in request_ids}
        kept, deleted, _ = sort_out(state.unsorted_entries_of(request_ids), Timeline())
        gone = set(ids_of(deleted))
        segments = in_precedence(pa.concat_tables(of_kind(entries, Kind.SEGMENT) for entries in (kept, deleted)))
        ids = list(ids_of(segments))
        for entry in map(
            _Entry,
            range(self._num_rows, self._num_rows + len(ids)),
            ids,
            map(gone.__contains__, ids),
            *(segments[name].to_pylist() for name in ("request_id", "start", "num_rows", "parent", "inherited")),
            column(segments, "attempt", null=0).tolist(),
            column(segments, "step").tolist(),
            _moments(segments),
        ):
            self._segments[entry.request_id].append(entry)
        self._tables.append(segments)
        self._num_rows += len(ids)

        if len(left := of_kind(kept, Kind.INHERIT)):
            children = zip(left["request_id"].to_pylist(), _moments(left), strict=True)
            first_commits: dict[tuple[str, int], tuple[str, int]] = {}  # two deletes may have raced
            for own, child, target in sorted(zip(ids_of(left), children, ids_of(left, TARGET_COLUMNS), strict=True)):
                if first_commits.setdefault(child, own[:2]) == own[:2]:
                    self._bequests.setdefault(child, set()).add(target)


def _reach(sources: list[tuple[_Entry, int]]) -> int:
    """Up to which position they have a row for each, be it a missing one."""
    reached = 0
    for start, stop in sorted((entry.start, min(entry.start + entry.num_rows, cut)) for entry, cut in sources):
        if start <= reached:
            reached = max(reached, stop)
    return reached


def _moments(entries: pa.Table) -> list[int]:
    return list(entries["captured_at"].cast(pa.int64()).to_pylist())


def _lacking_references(entries: list[_Entry]) -> list[_Entry]:
    bound = {entry.id for entry in entries if entry.inherited is not None}
    return [entry for entry in entries if entry.parent is not None and entry.start and entry.id not in bound]


def _heir(entries: list[_Entry]) -> _Entry | None:
    """Of a request's segments, the first that names a parent decides. None if it has nothing left to inherit."""
    first = next((entry for entry in entries if entry.parent is not None), None)
    return first if first and first.start and first.inherited is None else None


def _references(segments: pa.Table, children: Any, sources: Any, cuts: Any, ranks: Any) -> pa.Table:
    references, parents = segments.take(children), segments.select(_FROM_PARENT).take(sources)
    cells = (references[name].cast(pa.string()).fill_null("") for name in ("writer", "sequence", "attempt", "step"))
    columns = {name: parents[name] for name in _FROM_PARENT} | {
        "stop": np.minimum(column(parents, "stop"), cuts),
        "num_rows": np.minimum(column(parents, "num_rows"), cuts - column(parents, "start")),
        "missing": _cut(parents["missing"], cuts),
        "responses": _cut(parents["responses"], cuts),
        "whole_stop": whole_stops(references),
        "inherited": ranks,
        "final": np.zeros(len(references), bool),
        "finish_reason": pa.nulls(len(references)),
        "rollup_file": pc.binary_join_element_wise(UNCOUNTED, *cells, "-"),
    }
    for name, values in columns.items():
        references = with_column(references, name, pa.array(values) if isinstance(values, np.ndarray) else values)
    return references


def _cut(lists: pa.ChunkedArray, stops: Any) -> pa.Array:
    """Each list of ranges, up to its stop."""
    whole = lists.combine_chunks()
    owner = np.asarray(whole.value_parent_indices(), np.int64)
    starts, ends = (np.asarray(values) for values in whole.flatten().flatten())
    kept = starts < stops[owner]
    ends = np.minimum(ends, stops[owner]).astype(np.int32)
    ranges = pa.StructArray.from_arrays([pa.array(starts[kept]), pa.array(ends[kept])], ["start", "stop"])
    offsets = np.searchsorted(owner[kept], np.arange(len(whole) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, ranges, RANGES)
