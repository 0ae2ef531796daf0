"""From requests' maps to their routing. `get` and `fetch` both end here."""

from collections.abc import Sequence

from routelake.errors import ConflictError
from routelake.lake.format import packing
from routelake.lake.read.joined_tokens import Conflict, JoinedTokens
from routelake.lake.read.ranged_fetch import Fetcher
from routelake.lake.read.request_map import RequestMap
from routelake.lake.read.slab import Part, slabs_for
from routelake.lake.routing import Routing
from routelake.lake.shape import ModelShape

Wanted = Sequence[tuple[RequestMap, slice]]  # a request, and the positions to read of it


def read(fetcher: Fetcher, shape: ModelShape, wanted: Wanted, layers: tuple[int, ...]) -> list[Routing]:
    routings = []
    for result in read_each(fetcher, shape, wanted, layers):
        if isinstance(result, ConflictError):
            raise result
        routings.append(result)
    return routings


def read_each(
    fetcher: Fetcher, shape: ModelShape, wanted: Wanted, layers: tuple[int, ...]
) -> list[Routing | ConflictError]:
    """A conflict costs only its own request."""
    word_columns = packing.word_columns(shape, layers)
    parts = []
    for request, positions in wanted:
        start, stop, _ = positions.indices(request.num_tokens)
        parts.append(Part(request, start, max(start, stop)))
    slabs = list(slabs_for(parts, len(word_columns)))
    # Segments are compared whole, whatever part is read: a difference anywhere makes all later routing another story's.
    several = {id(request): request for request, _ in wanted if request.joined}
    joined = {key: JoinedTokens(request) for key, request in several.items()}
    pieces = [piece for slab in slabs for piece in slab.pieces()]
    pieces += [piece for each in joined.values() for piece in each.pieces]
    fetcher.fill(pieces, word_columns, all_layers=len(layers) == shape.num_moe_layers)
    for slab in slabs:
        slab.finish(shape, layers)
    conflicts = {key: each.conflict() for key, each in joined.items()}
    return [_result(part, joined.get(id(part.request)), conflicts.get(id(part.request))) for part in parts]


def _result(part: Part, joined: JoinedTokens | None, conflict: Conflict | None) -> Routing | ConflictError:
    if conflict:
        return ConflictError(
            f"request {part.request.request_id!r} has segments that disagree {conflict.text}; "
            "read them one by one with run.segments, or delete the request"
        )
    assert part.routing
    if joined:
        part.routing.token_ids[:] = joined.token_ids()[part.start : part.stop]
        part.routing.logprobs[:] = joined.logprobs()[part.start : part.stop]
    return part.routing
