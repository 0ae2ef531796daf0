"""A run as it was at one moment."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import pyarrow as pa

from routelake import validation
from routelake.errors import FormatError, InputError, NotFoundError
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.catalog.inheritance import Inheritance, inherit, links, with_inherited
from routelake.lake.catalog.merge import Merged, in_precedence, merge
from routelake.lake.catalog.references import by_append
from routelake.lake.catalog.request_table import summarize
from routelake.lake.catalog.state import CatalogState, named_requests
from routelake.lake.format.commit import Commit, Kind, of_kind
from routelake.lake.format.manifest import Manifest
from routelake.lake.read import assembly
from routelake.lake.read.joined_tokens import Conflict, JoinedTokens
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.request_map import RequestMap, maps_of
from routelake.lake.routing import Routing
from routelake.lake.shape import ModelShape
from routelake.lake.store import MissingObjectError, Store
from routelake.lake.threads import cached_property
from routelake.validation import whole_number

Result = TypeVar("Result")
Positions = slice | Sequence[slice | None] | None


class Snapshot:
    """Internal. Its reads never look for new commits, so they all agree. It survives a pickle."""

    def __init__(self, store: Store, manifest: Manifest, fetcher: Fetcher, state: CatalogState) -> None:
        self.store = store
        self.manifest = manifest
        self.fetcher = fetcher
        self.state = state
        self._successor: Snapshot | None = None
        self._children: dict[str, set[str]] | None = None  # by parent: all that may be unbound, and perhaps more

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.store, self.manifest, self.fetcher, self.state)

    @property
    def attempt(self) -> int:
        return self.state.attempt

    def as_of(self, attempt: int) -> "Snapshot":
        """The run as that attempt left it."""
        state = self.state.as_of(attempt)
        return self if state is self.state else Snapshot(self.store, self.manifest, self.fetcher, state)

    def surviving_gc(self, read: Callable[["Snapshot"], Result]) -> Result:
        """Read from this snapshot, or from the newest if compaction and gc have since replaced its files."""
        if self._successor is None:
            try:
                return read(self)
            except (FormatError, MissingObjectError):
                state = Catalog(self.store, self.manifest).refresh()
                if state.checkpoint_number == self.state.checkpoint_number:
                    raise
                self._successor = Snapshot(self.store, self.manifest, self.fetcher, state).as_of(self.attempt)
        return self._successor.surviving_gc(read)

    def changed_since(self, earlier: "Snapshot") -> set[str] | None:
        """The requests that commits have named since an earlier snapshot of the same Run, and their descendants.

        None after a checkpoint or a rewind.
        """
        if self.state.checkpoint is not earlier.state.checkpoint or self.state.timeline != earlier.state.timeline:
            return None
        new = self.state.commits[len(earlier.state.commits) :]
        children, tables = earlier._children, [item.entries for item in new]
        if children is None:
            if not new:
                return set()
            waiting = self.state.checkpoint.head.unsettled if self.state.checkpoint else ()
            children, tables = {}, [item.entries for item in self.state.commits]
            tables += self.state.unsorted_entries_of(waiting) if waiting else ()
        for parent, child in (link for entries in tables for link in links(entries)):
            children.setdefault(parent, set()).add(child)
        self._children = children
        changed = found = named_requests(new)
        while found := set().union(*(children.get(request_id, ()) for request_id in found)) - changed:
            changed |= found
        return changed

    @cached_property
    def inheritance(self) -> Inheritance:
        """Of the live children that compaction has not bound."""
        return inherit(self.state, of_kind(self.state.unsettled.live, Kind.SEGMENT))

    @cached_property
    def merged(self) -> Merged:
        """All live segments of the run."""
        return self._merge(self.state.everything.live)

    @cached_property
    def merged_unsettled(self) -> Merged:
        """The live segments of the requests that compaction has not dealt with."""
        return self._merge(self.state.unsettled.live) if self.state.checkpoint else self.merged

    def _merge(self, entries: pa.Table) -> Merged:
        if entries["parent"].null_count < len(entries):
            entries = pa.concat_tables([entries, self.inheritance.references])
        return merge(entries)

    @cached_property
    def requests(self) -> pa.Table:
        """A row for each request of the run, by request id."""
        return summarize(self.merged, self.state.everything.live)

    def lookup(self, request_ids: Collection[str]) -> tuple[Merged, pa.Table]:
        """`merged` and `requests` for those of these requests that are there, at a cost that follows their number."""
        entries = self.state.entries_of(request_ids)
        merged = merge(with_inherited(self.state, of_kind(entries, Kind.SEGMENT)))
        return merged, summarize(merged, entries)

    def maps(self, request_ids: Collection[str]) -> dict[str, RequestMap]:
        """Of those of these requests that are there."""
        return {request.request_id: request for request in maps_of(*self.lookup(request_ids))}

    def subset(self, request_ids: Collection[str]) -> "Snapshot":
        """These requests alone, small enough to send to another machine. It has no rollups to speak of."""
        entries = self.state.entries_of(request_ids)
        entries = pa.concat_tables([entries, inherit(self.state, of_kind(entries, Kind.SEGMENT)).references])
        state = CatalogState().after([Commit("", 0, entries, frozenset())]).under(self.state.timeline)
        return Snapshot(self.store, self.manifest, self.fetcher, state)

    def get_many(
        self, request_ids: Sequence[str], layers: Iterable[int] | None = None, positions: Positions = None
    ) -> list[Routing]:
        chosen, slices = self.check_layers(layers), check_positions(positions, len(request_ids))
        return self.surviving_gc(lambda snapshot: snapshot._get_many(request_ids, chosen, slices))

    def _get_many(self, request_ids: Sequence[str], chosen: tuple[int, ...], slices: list[slice]) -> list[Routing]:
        maps = self.maps(request_ids)
        self.require(request_ids, maps)
        wanted = [(maps[request_id], part) for request_id, part in zip(request_ids, slices, strict=True)]
        return assembly.read(self.fetcher, self.manifest.shape, wanted, chosen)

    def segments(self, request_id: str) -> list[Routing]:
        """Each segment by itself, in order of precedence."""
        chosen = self.manifest.shape.moe_layers
        entries = self.state.entries_of([validation.text("request_id", request_id)])
        segments, bounds = by_append(in_precedence(entries))
        self.require([request_id], segments["request_id"].to_pylist())
        routings = []
        for first, stop in pairwise(bounds.tolist()):
            alone, start = merge(segments.slice(first, stop - first)), segments["start"][first].as_py()
            summary = summarize(alone, entries)
            [request] = maps_of(alone, summary)
            routings += assembly.read(self.fetcher, self.manifest.shape, [(request, slice(start, None))], chosen)
        return routings

    def conflicts(self, request_ids: Collection[str]) -> set[str]:
        return set(self.conflict_places(request_ids))

    def conflict_places(self, request_ids: Collection[str]) -> dict[str, Conflict]:
        """Those of these requests whose segments disagree. It reads the token ids of those that are joined."""
        maps = self.maps(request_ids)
        joined = {name: JoinedTokens(request) for name, request in maps.items() if request.joined}
        self.fetcher.fill(piece for each in joined.values() for piece in each.pieces)
        return {name: conflict for name, each in joined.items() if (conflict := each.conflict())}

    def require(self, request_ids: Sequence[str], present: Iterable[str]) -> None:
        if absent := set(request_ids).difference(present):
            first = next(request_id for request_id in request_ids if request_id in absent)
            more = f", nor {len(absent) - 1} more of those asked for" if len(absent) > 1 else ""
            raise NotFoundError(f"run {self.manifest.name!r} has no request {first!r}{more}{self._why_absent(first)}")

    def _why_absent(self, request_id: str) -> str:
        if self.state.timeline.rewinds and not self.state.timeline.abandoned:
            superseded = of_kind(self.state.all_entries_of([request_id]).superseded, Kind.SEGMENT)
            if len(superseded):
                attempt = max(superseded["attempt"].to_pylist())
                return f": a rewind has superseded it, and lake.run({self.manifest.name!r}, attempt={attempt}) has it"
        return ""

    def check_layers(self, layers: Iterable[int] | None) -> tuple[int, ...]:
        return check_layers(layers, self.manifest.shape, self.manifest.name)


def check_layers(layers: Iterable[int] | None, shape: ModelShape, run_name: str) -> tuple[int, ...]:
    if layers is None:
        return shape.moe_layers
    if not isinstance(layers, Iterable):
        raise InputError(f"layers must be a list or a range of layer numbers, not {layers!r}")
    chosen = tuple(whole_number("a layer", layer) for layer in layers)
    for layer in chosen:
        if layer not in shape.moe_layers:
            raise InputError(f"layer {layer} has no routing: run {run_name!r} has {shape}")
    if len(set(chosen)) < len(chosen):
        raise InputError(f"layers names a layer twice: {list(chosen)}")
    return chosen


def check_positions(positions: Positions, num_requests: int) -> list[slice]:
    """A slice for each request."""
    each = list(positions) if isinstance(positions, Sequence) else [positions] * num_requests
    slices = [slice(None) if part is None else part for part in each]
    for part in slices:
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise InputError(f"positions must be a slice without a step, or one for each request, not {positions!r}")
        for bound in (part.start, part.stop):
            if bound is not None:
                whole_number("a bound of positions", bound, -(2**63))
    if len(slices) != num_requests:
        raise InputError(f"positions has {len(slices)} slices for {num_requests} requests")
    return slices
