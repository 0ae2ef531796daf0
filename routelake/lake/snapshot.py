"""A run as it was at one moment."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake import checks, reader
from routelake.lake.catalog import CatalogState, of_kind
from routelake.lake.commit import Kind
from routelake.lake.errors import InputError, NotFoundError
from routelake.lake.fetch import Fetcher
from routelake.lake.manifest import Manifest
from routelake.lake.merge import Merged, merge
from routelake.lake.requests import summarize
from routelake.lake.routing import Routing
from routelake.lake.shape import whole_number
from routelake.lake.store import Store

Positions = slice | Sequence[slice | None] | None


class Snapshot:
    """Internal. Its reads never look for new commits, so they all agree. It survives a pickle."""

    def __init__(self, store: Store, manifest: Manifest, fetcher: Fetcher, state: CatalogState) -> None:
        self.store = store
        self.manifest = manifest
        self.fetcher = fetcher
        self.state = state

    @cached_property
    def merged(self) -> Merged:
        """All live segments of the run."""
        return merge(of_kind(self.state.live, Kind.SEGMENT))

    @cached_property
    def requests(self) -> pa.Table:
        """A row for each request of the run, by request id."""
        return summarize(self.merged, of_kind(self.state.live, Kind.ANNOTATION))

    def lookup(self, request_ids: Iterable[str]) -> tuple[Merged, pa.Table]:
        """`merged` and `requests` for those of these requests that are there, at a cost that follows their number."""
        entries = self.state.entries_of(request_ids)
        merged = merge(of_kind(entries, Kind.SEGMENT))
        return merged, summarize(merged, of_kind(entries, Kind.ANNOTATION))

    def get_many(
        self, request_ids: Sequence[str], layers: Iterable[int] | None = None, positions: Positions = None
    ) -> list[Routing]:
        chosen = self.check_layers(layers)
        slices = check_positions(positions, len(request_ids))
        merged, summary = self.lookup(request_ids)
        numbers = {request_id: number for number, request_id in enumerate(summary["request_id"].to_pylist())}
        self.require(request_ids, numbers)
        wanted = [(numbers[request_id], part) for request_id, part in zip(request_ids, slices, strict=True)]
        return reader.read(self.fetcher, self.manifest.shape, merged, summary, wanted, chosen)

    def segments(self, request_id: str, layers: Iterable[int] | None = None) -> list[Routing]:
        """Each segment as it was appended, in order of precedence."""
        chosen = self.check_layers(layers)
        entries = self.state.entries_of([checks.text("request_id", request_id)])
        segments = merge(of_kind(entries, Kind.SEGMENT)).segments
        self.require([request_id], segments["request_id"].to_pylist())
        routings = []
        for row, start in enumerate(segments["start"].to_pylist()):
            alone = merge(segments.slice(row, 1))
            summary = summarize(alone, of_kind(entries, Kind.ANNOTATION))
            routings += reader.read(
                self.fetcher, self.manifest.shape, alone, summary, [(0, slice(start, None))], chosen
            )
        return routings

    def conflicts(self, request_ids: Iterable[str]) -> set[str]:
        """Those of these requests whose segments disagree. It reads the token ids of those with several."""
        merged, summary = self.lookup(request_ids)
        several = pc.indices_nonzero(pc.greater(summary["segments"], 1)).to_pylist()
        turns = {number: reader.turns_of(merged, number) for number in several}
        self.fetcher.fill(piece for each in turns.values() for piece in each.pieces)
        return {summary["request_id"][number].as_py() for number, each in turns.items() if each.conflict()}

    def require(self, request_ids: Sequence[str], present: Iterable[str]) -> None:
        if absent := set(request_ids).difference(present):
            first = next(request_id for request_id in request_ids if request_id in absent)
            more = f", nor {len(absent) - 1} more of those asked for" if len(absent) > 1 else ""
            raise NotFoundError(f"run {self.manifest.name!r} has no request {first!r}{more}")

    def check_layers(self, layers: Iterable[int] | None) -> tuple[int, ...]:
        shape = self.manifest.shape
        if layers is None:
            return shape.moe_layers
        if not isinstance(layers, Iterable):
            raise InputError(f"layers must be a list or a range of layer numbers, not {layers!r}")
        chosen = tuple(whole_number("a layer", layer) for layer in layers)
        for layer in chosen:
            if layer not in shape.moe_layers:
                raise InputError(f"layer {layer} has no routing: run {self.manifest.name!r} has {shape}")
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
